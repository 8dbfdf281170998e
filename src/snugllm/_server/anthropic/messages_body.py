"""The bodies of requests to /v1/messages."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, SkipValidation

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import ChatRequest, Conversation, Tool, ToolChoice
from snugllm._frontend.prompts import Prompts
from snugllm._server import limits
from snugllm._server.anthropic.messages_history import read_history
from snugllm._server.blocks import UNSUPPORTED_IN_BLOCKS
from snugllm._server.fields import Body, Effort, GenerationBody, Messages, TemplateBody
from snugllm._server.json_text import Json

_TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class MessagesTool(Body):
    type: str = "custom"
    name: str = Field("", max_length=256)
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False

    def tool(self, place: str) -> Tool:
        if self.type != "custom":
            raise RequestError(
                f"{place} has the type {self.type[:60]!r}, which Anthropic's servers define or run, "
                "and this one does not. Give a tool of your own, with an input_schema.",
                place,
            )
        if not self.name or self.input_schema is None:
            raise RequestError(f"{place} needs a name and an input_schema.", place)
        return Tool(self.name, self.description, self.input_schema, self.strict)


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = Field(default=None, max_length=256)
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(TemplateBody):
    messages: Messages
    system: SkipValidation[str | list[Json] | None] = None
    tools: list[MessagesTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    def conversation(self, prompts: Prompts) -> Conversation:
        messages = read_history(self.system, self.messages)
        tools = [tool.tool(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        goes_on = _settle_prefill(messages)
        conversation = self._conversation(
            messages, tools, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
        return replace(conversation, reasoning_effort=conversation.reasoning_effort or self._effort(prompts))

    def _effort(self, prompts: Prompts) -> str | None:
        """An effort alone asks for no thought. Nor does silence, unless the operator has chosen otherwise."""
        if self.thinking is None:
            return None if "enable_thinking" in prompts.options.default_chat_template_kwargs else "none"
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "high"


class MessagesBody(GenerationBody, CountTokensBody):
    UNSUPPORTED = UNSUPPORTED_IN_BLOCKS | {"container": (), "mcp_servers": ([],)}

    max_tokens: int = Field(ge=1)  # cut to the room that the prompt leaves
    stop_sequences: list[str] | None = Field(None, max_length=limits.MAX_STOP_STRINGS)
    output_format: OutputFormat | None = None  # the earlier place of output_config.format

    def chat_request(self, prompts: Prompts) -> ChatRequest:
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise RequestError('A tool_choice of type "tool" needs a name.', "tool_choice")
        conversation = self.conversation(prompts)
        if conversation.continue_final_message and self._answer_format():
            raise RequestError(
                "A format holds the reply from its start, so it cannot go on from a last message of the "
                "assistant. Leave one of them out.",
                "messages",
            )
        return ChatRequest(
            conversation,
            self.sampling_params(prompts.processor),
            _TOOL_CHOICES[choice.type],
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            self.cache_salt,
        )

    def _answer_format(self) -> Json:
        form = self.output_config.format or self.output_format
        return {} if form is None else {"json": form.schema_}

    def _with_own_fields(self, values: Json) -> Json:
        if self.thinking and self.thinking.budget_tokens is not None:
            values["thinking_token_budget"] = self.thinking.budget_tokens
        return values | {"stop": self.stop_sequences or self.stop}


def _settle_prefill(messages: list[Json]) -> bool:
    """A last message from the assistant is the start of the reply. Returns whether there is one to go on."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return False
    if not last["content"]:
        messages.pop()
        return False
    if isinstance(last["content"], list) and all(part["type"] == "text" for part in last["content"]):
        last["content"] = "".join(part["text"] for part in last["content"])
    return True
