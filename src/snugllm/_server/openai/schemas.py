"""The bodies of requests for Chat Completions, Completions and tokens."""

from typing import Any, Literal

from pydantic import Field, SkipValidation, StrictInt, model_validator

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import ChatRequest, Conversation, ToolChoice
from snugllm._frontend.input_processor import InputProcessor
from snugllm._server import limits
from snugllm._server.fields import (
    UNSUPPORTED_FIELDS,
    Body,
    FunctionDefinition,
    FunctionName,
    GenerationBody,
    Messages,
    ModelBody,
    TemplateBody,
)
from snugllm._server.json_text import Json
from snugllm.sampling_params import SamplingParams


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Body):
    schema_: Json = Field(default={"type": "object"}, alias="schema")
    name: str | None = None  # a label
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedToolChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChoicesBody(GenerationBody):
    """What chats and completions have in common."""

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()

    def sampling_params(self, processor: InputProcessor) -> SamplingParams:
        # Not in the words of a full context, which would make an agent compact its history in vain.
        if (self.max_tokens or 0) > processor.max_model_len:
            raise RequestError(
                f"max_tokens is {self.max_tokens}, but the context holds {processor.max_model_len} tokens "
                "(max_model_len). Lower it, or leave it out.",
                "max_tokens",
            )
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        return super().sampling_params(processor)

    def _answer_format(self) -> Json:
        if self.response_format.type != "json_schema":
            return {"json_object": True} if self.response_format.type == "json_object" else {}
        if self.response_format.json_schema is None:
            raise RequestError("This response_format needs a json_schema field.", "response_format")
        return {"json": self.response_format.json_schema.schema_}


class CompletionBody(ChoicesBody):
    UNSUPPORTED = UNSUPPORTED_FIELDS | {"mm_processor_kwargs": ({},)}

    # Pydantic would try each form in turn, on what may be a million ids, without letting a stream run.
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    def is_simple(self) -> bool:
        """One free-form answer to one prompt, which takes little work to prepare."""
        free_form = self.structured_outputs is None and self.response_format.type == "text"
        return free_form and self.n in (None, 1) and len(self.prompts()) == 1

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        batch: list[Any] = prompt if is_batch else [prompt]
        for one in batch:
            if not (isinstance(one, str) or (isinstance(one, list) and all(type(t) is int for t in one))):
                raise RequestError("prompt must be text, a list of token ids, or a list of either.", "prompt")
        return batch

    def _with_own_fields(self, values: Json) -> Json:
        values |= {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            values["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if self.echo and self.max_tokens == 0:  # the engine always writes a token, which the reply leaves out
            values["max_tokens"] = 1
        return values


class ConversationBody(TemplateBody):
    messages: Messages
    tools: list[FunctionTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return self._conversation(
            self.messages,
            [tool.function.tool() for tool in self.tools],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(ChoicesBody, ConversationBody):
    UNSUPPORTED = UNSUPPORTED_FIELDS | {"echo": (False,)}

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: NamedToolChoice | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _settle(self) -> "ChatBody":
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        return self

    @model_validator(mode="before")
    @classmethod
    def _check_mode(cls, body: Any) -> Any:
        mode = body.get("tool_choice") if isinstance(body, dict) else None
        if not isinstance(mode, dict | None) and mode not in ("none", "auto", "required"):
            raise RequestError('tool_choice must be "none", "auto", "required" or a function.', "tool_choice")
        return body

    def chat_request(self, processor: InputProcessor) -> ChatRequest:
        choice = self.tool_choice
        return ChatRequest(
            self.conversation(),
            self.sampling_params(processor),
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            self.parallel_tool_calls,
            self.cache_salt,
        )

    def _with_own_fields(self, values: Json) -> Json:
        # A chat has no default limit on its length.
        return {"max_tokens": None, **values, "logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeBody(ConversationBody):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: Messages = Field([])
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[StrictInt] = Field(fail_fast=True)
