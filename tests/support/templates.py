"""Small chat templates, each with the limits of one family's own."""

from support.paths import shared

GEMMA = ("E2B.2026-04", "E2B.2026-07", "large.2026-04", "large.2026-07")

_OPEN = "{% if add_generation_prompt %}<|turn>assistant\n{% endif %}"
OTHERS = {
    # Writes all that it is given, but reads only strings.
    "qwen": (
        "{% if tools %}<|turn>tools\n{{ tools | tojson }}<turn|>{% endif %}{% for m in messages %}"
        "{% if m.role in ['system', 'user', 'assistant', 'tool'] %}<|turn>{{ m.role + '\n' + m.content }}"
        "{% for c in m.tool_calls %}<|tool_call>{{ c.function | tojson }}<tool_call|>{% endfor %}<turn|>"
        "{% endif %}{% endfor %}" + _OPEN
    ),
    # One call a message, and no text beside it.
    "llama": (
        "{% if tools %}<|turn>tools\n{{ tools | tojson }}<turn|>{% endif %}{% for m in messages %}"
        "{% if 'tool_calls' not in m %}<|turn>{{ m.role + '\n' + m.content | trim }}<turn|>"
        "{% elif m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}"
        "{% else %}<|turn>assistant\n{{ m.tool_calls[0].function | tojson }}<turn|>{% endif %}{% endfor %}"
        + _OPEN
    ),
    # Strict about roles and ids. The system message goes into the last message, if a user wrote that.
    "mistral": (
        "{% set has_system = messages[0].role == 'system' %}{% set turn = namespace(of='user') %}"
        "{% if tools %}<|tool>{{ tools | tojson }}<tool|>{% endif %}"
        "{% for m in messages[1 if has_system else 0:] %}{% if m.tool_calls %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"
        "<|tool_call>{{ c | tojson }}<tool_call|>{% endfor %}{% elif m.role == 'tool' %}"
        "<|tool_response>{{ m.tool_call_id + m.content }}<tool_response|>"
        "{% elif m.role != turn.of %}{{ raise_exception('Roles must alternate') }}{% else %}"
        "{% set turn.of = 'assistant' if m.role == 'user' else 'user' %}<|turn>"
        "{{ messages[0].content if has_system and loop.last and m.role == 'user' }}{{ '\n' + m.content }}"
        "<turn|>{% endif %}{% endfor %}"
    ),
    # Knows nothing of tools.
    "phi": (
        "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
        "<|turn>{{ m.role + '\n' + m.content }}<turn|>{% endfor %}" + _OPEN
    ),
}


def template(name):
    """All are written in the markers of the tiny models' tokenizer."""
    if name in OTHERS:
        return "{{ bos_token }}" + OTHERS[name]
    return shared(f"gemma4/templates/chat_template.{name}.jinja").read_text("utf-8")
