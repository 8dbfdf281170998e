"""What a chat's tools and tool_choice mean for its grammar and its parser."""

import math
from dataclasses import dataclass, field

from snugllm._engine.grammar.matcher import Grammar
from snugllm._errors import RequestError
from snugllm._frontend.grammar.sources import Calls, Function, write_grammar
from snugllm._frontend.text.markup import CALL_SYNTAXES, CallSyntax
from snugllm._server.prompts import Prompts
from snugllm._server.schemas import ChatRequest, NamedToolChoice
from snugllm.sampling_params import StructuredOutputsParams


@dataclass(frozen=True)
class ToolUse:
    syntax: CallSyntax | None  # of the calls to look for in the output
    grammar: Grammar | None
    bans: dict[int, float] = field(default_factory=dict)


def plan_tool_use(request: ChatRequest, answer: StructuredOutputsParams | None, prompts: Prompts) -> ToolUse:
    """`answer` is the form of a reply that calls no tool."""
    choice, tools = request.tool_choice, [tool.function for tool in request.tools]
    syntax, token_id = prompts.processor.markup.calls, prompts.processor.tokenizer.token_id
    opener = token_id(syntax.opener) if syntax else None
    if choice == "none" or (choice == "auto" and not tools):
        bans = {opener: -math.inf} if tools and opener is not None else {}
        return ToolUse(None, None if answer is None else write_grammar(answer), bans)

    if isinstance(choice, NamedToolChoice):
        tools = [tool for tool in tools if tool.name == choice.function.name]
        if not tools:
            raise RequestError(
                f"tool_choice names {choice.function.name}, which is not in tools.", "tool_choice"
            )
    elif not tools:
        raise RequestError('tool_choice "required" needs at least one tool in tools.', "tool_choice")
    elif choice == "auto" and not (syntax and prompts.options.enable_auto_tool_choice):
        remedy = "Start the server with --enable-auto-tool-choice and --tool-call-parser hermes"
        if syntax:
            remedy = "Start the server without --no-enable-auto-tool-choice"
        raise RequestError(
            f'This server looks for no tool calls, so tool_choice cannot be "auto". {remedy}, or use '
            '"required" or a named function.',
            "tool_choice",
        )

    syntax = syntax or CALL_SYNTAXES["hermes"]  # a grammar can make any model write this one
    functions = [Function(tool.name, tool.parameters, tool.strict) for tool in tools]
    several = request.parallel_tool_calls and not isinstance(choice, NamedToolChoice)
    calls = Calls(functions, syntax, token_id, several)
    if choice != "auto":
        return ToolUse(syntax, write_grammar(None, calls))
    if answer is not None:
        return ToolUse(syntax, write_grammar(answer, calls))
    if opener is not None and any(tool.strict for tool in tools):
        return ToolUse(syntax, write_grammar(None, calls, trigger=opener))
    return ToolUse(syntax, None)
