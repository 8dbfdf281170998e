"""What a chat's tools and tool_choice mean for its grammar and its parser."""

import math
from dataclasses import dataclass, field

from snugllm._engine.grammar.matcher import Grammar
from snugllm._errors import RequestError
from snugllm._frontend.chat_request import ChatRequest
from snugllm._frontend.grammar.sources import Calls, Function, write_grammar
from snugllm._frontend.prompts import Prompts
from snugllm._frontend.text.markup import CALL_SYNTAXES, CallSyntax


@dataclass(frozen=True)
class ToolUse:
    syntax: CallSyntax | None  # of the calls to look for in the output
    grammar: Grammar | None
    bans: dict[int, float] = field(default_factory=dict)


def plan_tool_use(request: ChatRequest, prompts: Prompts) -> ToolUse:
    choice, tools = request.tool_choice, request.conversation.tools
    answer = request.params.structured_outputs  # the form of a reply that calls no tool
    syntax, token_id = prompts.processor.markup.calls, prompts.processor.tokenizer.token_id
    opener = token_id(syntax.opener) if syntax else None
    if choice == "none" or (choice == "auto" and not tools):
        bans = {opener: -math.inf} if tools and opener is not None else {}
        return ToolUse(None, None if answer is None else write_grammar(answer), bans)

    if request.named_tool is not None:
        tools = [tool for tool in tools if tool.name == request.named_tool]
        if not tools:
            raise RequestError(
                f"tool_choice names {request.named_tool}, which is not in tools.", "tool_choice"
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
    functions = [Function(tool.name, tool.parameters or {}, tool.strict) for tool in tools]
    several = request.parallel_tool_calls and request.named_tool is None
    calls = Calls(functions, syntax, token_id, several)
    if choice != "auto":
        return ToolUse(syntax, write_grammar(None, calls))
    if answer is not None:
        return ToolUse(syntax, write_grammar(answer, calls))
    if opener is not None and any(tool.strict for tool in tools):
        return ToolUse(syntax, write_grammar(None, calls, trigger=opener))
    return ToolUse(syntax, None)
