"""Renders chat templates in a sandbox, in the Jinja dialect that models on the hub are written for."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from snugllm._errors import ConfigError, RequestError

Message = Mapping[str, Any]

# Put after the text to be continued, to find where the template's closing tokens begin.
_CUT = "\ue000snugllm-continues-here\ue000"


def render_chat(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    """The prompt for a conversation. `variables` holds the tools, special tokens and the user's extras."""
    if continue_final_message:
        if add_generation_prompt:
            raise RequestError(
                "continue_final_message leaves no room for a new turn. Set add_generation_prompt to false."
            )
        content = messages[-1].get("content")
        if not isinstance(content, str):
            raise RequestError("continue_final_message needs a final message with text content.")
        messages = [*messages[:-1], {**messages[-1], "content": f"{content}{_CUT} "}]

    try:
        prompt = _compile(source).render(
            {
                "documents": None,
                **variables,
                "messages": messages,
                "add_generation_prompt": add_generation_prompt,
            }
        )
    except Exception as error:  # a template is a program, and odd messages can make it raise anything
        raise RequestError(f"The chat template failed: {' '.join(str(error).split())}") from error

    if not continue_final_message:
        return prompt
    kept, found, closing = prompt.rpartition(_CUT)
    if not found:
        raise RequestError("The chat template drops the final message, so it cannot be continued.")
    # A template that trimmed the space after the cut would have trimmed the message's own, too.
    return kept if closing.startswith(" ") else kept.rstrip()


def check_template(source: str) -> None:
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is not valid Jinja. Line {error.lineno}: {error.message}"
        ) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(source)
