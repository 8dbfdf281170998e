"""Agents' conversations render under every published Gemma 4 template."""

from pathlib import Path

import pytest
from support.paths import shared
from support.tiny import tiny_model, user_says

from snugllm._frontend.text.markup import CALL_SYNTAXES, THOUGHT_SYNTAXES, Markup, Thinking
from snugllm._frontend.text.tokenizer import Tokenizer

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": null}'}}
HISTORY = [
    *user_says("Go"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "done"},
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Path(tiny_model()))


@pytest.mark.parametrize("name", ["E2B.2026-04", "E2B.2026-07", "large.2026-04", "large.2026-07"])
def test_null_argument_and_untyped_property_render(tokenizer, name):
    template = shared(f"gemma4/templates/chat_template.{name}.jinja").read_text("utf-8")

    text = tokenizer.render_chat(HISTORY, tools=[TOOL], chat_template=template).text

    assert "declaration:f{" in text
    assert f"call:f{{a:{'None' if name.endswith('04') else 'null'}}}" in text
    assert text.endswith('response:f{value:<|"|>done<|"|>}<tool_response|>')


def test_syntaxes_are_chosen_from_the_tokenizer(tokenizer):
    markup = Markup(tokenizer)

    assert (markup.thoughts, markup.calls) == (THOUGHT_SYNTAXES["gemma4"], CALL_SYNTAXES["gemma4"])
    assert Markup(tokenizer, tool_call_parser="hermes").calls == CALL_SYNTAXES["hermes"]


@pytest.mark.parametrize(
    ("messages", "thinks", "state"),
    [
        (user_says("Hi"), False, Thinking.NO),
        (user_says("Hi"), True, Thinking.INVITED),
        (user_says("What is <|channel>?"), True, Thinking.INVITED),
        (HISTORY, False, Thinking.NO),
        (HISTORY, True, Thinking.BEGUN),
    ],
)
def test_prompt_shows_whether_a_thought_comes(tokenizer, messages, thinks, state):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinks)

    assert Markup(tokenizer).thinking(prompt) is state
