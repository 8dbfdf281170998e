"""Compiles chat templates for a sandbox, in the Jinja dialect that models on the hub are written for."""

import json
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from snugllm._errors import ConfigError


def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
    )
    try:
        tree = environment.parse(source.removeprefix("\ufeff"))  # a byte order mark would be in every prompt
        for loop in tree.find_all(nodes.For):
            _leave_finished_search(loop)
        return environment.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"The chat template is not valid Jinja. Line {error.lineno}: {error.message}"
        ) from None


def _leave_finished_search(loop: nodes.For) -> None:
    """Adds the `break` to `{% for ... %}{% if not search.found %} ... {% endif %}{% endfor %}`.

    Gemma 4's templates run such a search from every message to the end of the chat, which takes quadratic
    time. A pass that does nothing cannot change the flag, so all later passes would do nothing too.
    """
    if loop.else_ or len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If):
        return
    test = branch.test
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=holder)):
            if holder == "loop" or holder in _assigned_names(loop.target):
                return
        case _:
            return
    if not branch.body:
        branch.body = [nodes.Break()]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.Break()]


def _assigned_names(target: nodes.Node) -> set[str]:
    return {node.name for node in (target, *target.find_all(nodes.Name)) if isinstance(node, nodes.Name)}


class _Sandbox(ImmutableSandboxedEnvironment):
    """Spares the commonest steps the sandbox's checks, which are most of the time that a long chat takes."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute == "get":
            return obj.get
        if type(obj) is Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute) if hasattr(obj, attribute) else super().getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if (
            isinstance(function, BuiltinMethodType)
            and type(function.__self__) is dict
            and function.__name__ == "get"
        ):
            return function(*args)
        return super().call(context, function, *args, **keywords)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
