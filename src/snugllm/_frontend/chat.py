"""Turns a chat request into the sequences that will answer it."""

import uuid
from dataclasses import replace

from snugllm._frontend.chat_request import ChatRequest
from snugllm._frontend.output.reply import Reply
from snugllm._frontend.output.reply_parser import ReplyFormat
from snugllm._frontend.prompts import Prompts
from snugllm._frontend.text.markup import Thinking
from snugllm._frontend.tool_use import plan_tool_use


def start_chat(request: ChatRequest, prompts: Prompts) -> Reply:
    """The reply, still empty: its sequences grow once an engine is given their requests."""
    processor, conversation, params = prompts.processor, request.conversation, request.params
    tools = plan_tool_use(request, prompts)
    params.logit_bias = (params.logit_bias or {}) | tools.bans
    if request.tool_choice == "none" and prompts.options.exclude_tools_when_tool_choice_none:
        conversation = replace(conversation, tools=())
    prompt, media = prompts.read_chat(conversation, salt=request.cache_salt)

    form = ReplyFormat(
        processor.markup.thoughts,
        tools.syntax,
        {tool.name: tool.parameters or {} for tool in conversation.tools},
        in_thought=processor.markup.thinking(prompt) is Thinking.BEGUN,
        verbatim=params.structured_outputs is not None,
        most_calls=None if request.parallel_tool_calls else 1,
    )
    sequences = processor.choices(
        uuid.uuid4().hex, prompt, params, request.cache_salt, tools.grammar, form, media
    )
    return Reply(sequences, params.n)
