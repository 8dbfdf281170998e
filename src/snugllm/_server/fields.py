"""The request fields that all protocols share. Null means the default, as clients expect."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator

from snugllm._errors import RequestError
from snugllm._frontend.chat_request import Conversation, Tool
from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.text.chat_messages import arguments_text
from snugllm._server import limits
from snugllm._server.bounded_json import check_size
from snugllm._server.json_text import Json
from snugllm.sampling_params import SamplingParams, StructuredOutputsParams

# Fields whose features we lack, with the values that ask for nothing.
Unsupported = Mapping[str, tuple[Any, ...]]

UNSUPPORTED_FIELDS: dict[str, tuple[Any, ...]] = {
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
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_BIAS_LIMIT = 100.0

Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    UNSUPPORTED: ClassVar[Unsupported] = {}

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

    def ignored_fields(self) -> Iterator[str]:
        """The paths of those that have no effect here. Clients add fields freely, so they are no error."""
        yield from self.model_extra or ()
        for name in self.model_fields_set.intersection(vars(self)):
            value = getattr(self, name)
            for inner in value if isinstance(value, list) else (value,):
                if not isinstance(inner, Body):
                    break
                yield from (f"{name}.{path}" for path in inner.ignored_fields())


class ModelBody(Body):
    model: str | None = None

    def has_own_grammar(self) -> bool:
        return False


class StructuredOutputs(Body):
    UNSUPPORTED = {"structural_tag": (), "disable_additional_properties": (False,)}

    json_: str | Json | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def as_keywords(self) -> Json:
        return self.model_dump(by_alias=True, exclude_unset=True, include=set(StructuredOutputs.model_fields))


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=256)


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _SamplingFields(Body):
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
    thinking_token_budget: int | None = None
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
    UNSUPPORTED = UNSUPPORTED_FIELDS

    stream: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    structured_outputs: StructuredOutputs | None = None

    def has_own_grammar(self) -> bool:
        return self.structured_outputs is not None and self.structured_outputs.grammar is not None

    def sampling_params(self, processor: InputProcessor) -> SamplingParams:
        given = {
            name: value for name in _SamplingFields.model_fields if (value := getattr(self, name)) is not None
        }
        values = {**processor.default_params, **given, "structured_outputs": self._structure()}
        if self.logit_bias:
            values["logit_bias"] = {
                token: min(max(bias, -_BIAS_LIMIT), _BIAS_LIMIT) for token, bias in self.logit_bias.items()
            }
        params = SamplingParams(**self._with_own_fields(values))
        if any(len(stop) > limits.MAX_STOP_LENGTH for stop in params.stop or ()):
            raise RequestError(f"A stop string may have {limits.MAX_STOP_LENGTH} characters at most.", "stop")
        return params

    def _structure(self) -> StructuredOutputsParams | None:
        fields = self.structured_outputs.as_keywords() if self.structured_outputs else {}
        own = self._answer_format()
        if "json" in own and "json" in fields:
            raise RequestError("Give a schema as the reply's format or in structured_outputs, not in both.")
        return StructuredOutputsParams(**fields | own) if fields or own else None

    def _answer_format(self) -> Json:
        """The protocol's own way to ask for JSON, as keywords of StructuredOutputsParams."""
        raise NotImplementedError

    def _with_own_fields(self, values: Json) -> Json:
        """Add the sampling options that each route spells in its own way."""
        raise NotImplementedError


class Reasoning(Body):
    effort: Effort | None = None
    enabled: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        """Some clients send the effort, or a switch, in place of the object."""
        return (
            {"enabled" if isinstance(given, bool) else "effort": given}
            if isinstance(given, bool | str)
            else given
        )


class TemplateBody(ModelBody):
    """The fields that reach the chat template. Clients have many ways to ask for a thought."""

    UNSUPPORTED: ClassVar[Unsupported] = {"chat_template": ()}

    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    mm_processor_kwargs: Json = {}

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        overridden = self.chat_template_kwargs.keys() & {"messages", "tools", "add_generation_prompt"}
        yield from (f"chat_template_kwargs.{name}" for name in sorted(overridden))

    def _conversation(self, messages: Sequence[Json], tools: Sequence[Tool], **more: bool) -> Conversation:
        for name, given, most in (
            ("messages", messages, limits.MAX_MESSAGES),
            ("tools", tools, limits.MAX_TOOLS),
        ):
            if len(given) > most:
                raise RequestError(f"A request may come to {most} {name} at most. Send fewer.", name)
        arguments = ",".join(_call_arguments(messages)).encode(errors="replace")
        check_size(arguments, "The JSON in the arguments of tool calls")
        variables = self.chat_template_kwargs
        switches = variables.get("enable_thinking"), self.enable_thinking, self.reasoning.enabled
        thinks = next((switch for switch in switches if switch is not None), None)
        # A template would take the text "false" for true.
        variables = variables | {"enable_thinking": False if thinks in ("false", "False") else thinks}
        return Conversation(
            messages,
            tools,
            self.reasoning_effort or self.reasoning.effort,
            template_variables=variables,
            mm_processor_kwargs=self.mm_processor_kwargs,
            **more,
        )


def _call_arguments(messages: Sequence[Json]) -> Iterator[str]:
    """JSON within strings, which the limits on the body did not see."""
    for message in messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield _closed(arguments_text(text))


def _closed(text: str) -> str:
    """A call that was cut off leaves a string and brackets open, which must not count against later calls."""
    in_string = text.replace("\\\\", "").replace('\\"', "").count('"') % 2
    if not in_string and text.rstrip()[-1:] in ("", "}"):
        return text
    return text + ' "' * in_string + "]" * min(text.count("{") + text.count("["), limits.MAX_JSON_DEPTH)
