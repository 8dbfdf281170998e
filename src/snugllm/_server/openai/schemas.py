"""The bodies of requests. Null means the default, and unknown fields are ignored, as clients expect."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, SkipValidation, StrictInt, model_validator

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import ChatRequest, Conversation, Tool, ToolChoice
from snugllm._frontend.input_processor import InputProcessor
from snugllm._server import limits
from snugllm._server.bounded_json import check_size
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams

# Fields of OpenAI's and vLLM's APIs whose features we lack, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_BIAS_LIMIT = 100.0

Messages = Annotated[
    list[dict[str, Any]], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
]


class _Body(BaseModel):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {key: value for key, value in body.items() if value is not None}
        for name in sorted(body.keys() & cls.UNSUPPORTED.keys()):
            if body[name] not in cls.UNSUPPORTED[name]:
                remedy = "Use structured_outputs." if name.startswith("guided_") else "Leave it out."
                raise RequestError(f"This server does not support {name} as given. {remedy}", name)
        return body


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(_Body):
    UNSUPPORTED = {"structural_tag": (), "disable_additional_properties": (False,)}

    json_: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class JsonSchemaFormat(_Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None


class FunctionName(_Body):
    name: str = Field(min_length=1, max_length=256)


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(_Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedToolChoice(_Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ModelBody(_Body):
    model: str | None = None


class _SamplingFields(_Body):
    """Passed to SamplingParams as they are, which checks them. One left out takes the model's default."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: list[int] | None = Field(None, max_length=limits.MAX_LISTED_TOKENS)
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_counts(cls, body: Any) -> Any:
        for name, most in (("stop", limits.MAX_STOP_STRINGS), ("logit_bias", limits.MAX_LISTED_TOKENS)):
            if isinstance(body, dict) and isinstance(body.get(name), list | dict) and len(body[name]) > most:
                raise RequestError(f"{name} may have {most} entries at most.", name)
        return body


class GenerationBody(_SamplingFields, ModelBody):
    """What chats and completions have in common."""

    UNSUPPORTED = _UNSUPPORTED | {"mm_processor_kwargs": ({},)}

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(None, max_length=1024)
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None

    def has_own_grammar(self) -> bool:
        return self.structured_outputs is not None and self.structured_outputs.grammar is not None

    def sampling_params(self, processor: InputProcessor) -> SamplingParams:
        if (self.max_tokens or 0) > processor.max_model_len:
            raise RequestError(
                f"max_tokens is {self.max_tokens}, but this model's maximum context length is "
                f"{processor.max_model_len}. Lower it, or leave it out.",
                "max_tokens",
            )
        given = {
            name: value for name in _SamplingFields.model_fields if (value := getattr(self, name)) is not None
        }
        values = {**processor.default_params, **given, "structured_outputs": self._structure()}
        if self.logit_bias:
            values["logit_bias"] = {
                token: min(max(bias, -_BIAS_LIMIT), _BIAS_LIMIT) for token, bias in self.logit_bias.items()
            }
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        params = SamplingParams(**self._with_own_fields(values))
        if any(len(stop) > limits.MAX_STOP_LENGTH for stop in params.stop or ()):
            raise RequestError(f"A stop string may have {limits.MAX_STOP_LENGTH} characters at most.", "stop")
        return params

    def _structure(self) -> StructuredOutputsParams | None:
        fields = (
            self.structured_outputs.model_dump(by_alias=True, exclude_unset=True)
            if self.structured_outputs
            else {}
        )
        if self.response_format.type == "json_object":
            fields["json_object"] = True
        elif self.response_format.type == "json_schema":
            if self.response_format.json_schema is None:
                raise RequestError("This response_format needs a json_schema field.", "response_format")
            if "json" in fields:
                raise RequestError("Give a schema in response_format or in structured_outputs, not in both.")
            fields["json"] = self.response_format.json_schema.schema_
        return StructuredOutputsParams(**fields) if fields else None

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add the sampling options that each endpoint spells in its own way."""
        raise NotImplementedError


class CompletionBody(GenerationBody):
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

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        values |= {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            values["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if self.echo and self.max_tokens == 0:  # the engine always writes a token, which the reply leaves out
            values["max_tokens"] = 1
        return values


class ConversationBody(ModelBody):
    """What the chat template reads."""

    messages: Messages
    tools: list[FunctionTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def conversation(self) -> Conversation:
        arguments = ",".join(self._call_arguments()).encode(errors="replace")
        check_size(arguments, "The JSON in the arguments of tool calls")
        return Conversation(
            self.messages,
            [Tool(**dict(tool.function)) for tool in self.tools],
            self.reasoning_effort,
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
            self.mm_processor_kwargs,
        )

    def _call_arguments(self) -> Iterator[str]:
        """JSON within strings, which the limits on the body did not see."""
        for message in self.messages:
            for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
                match call:
                    case {"function": {"arguments": str(text)}}:
                        yield text


class ChatBody(GenerationBody, ConversationBody):
    UNSUPPORTED = _UNSUPPORTED | {"echo": (False,)}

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

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        # A chat has no default limit on its length.
        return {"max_tokens": None, **values, "logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeBody(ConversationBody):
    """Either a prompt or messages."""

    UNSUPPORTED = {"chat_template": ()}

    prompt: str | None = None
    messages: Messages = []
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[StrictInt] = Field(fail_fast=True)
