"""The bodies of requests. Null means the default, and unknown fields are ignored, as clients expect."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, StrictInt, model_validator

from snugllm._server.errors import ApiError
from snugllm.sampling_params import SamplingParams

# Fields of OpenAI's and vLLM's APIs whose features we lack, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_BIAS_LIMIT = 100.0


class _Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return (
            {key: value for key, value in body.items() if value is not None}
            if isinstance(body, dict)
            else body
        )


class StreamOptions(_Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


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
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationRequest(_SamplingFields):
    """What chats and completions have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict):
            for name in sorted(body.keys() & _UNSUPPORTED.keys()):
                if body[name] is not None and body[name] not in _UNSUPPORTED[name]:
                    raise ApiError(400, f"This server does not support {name} as given. Leave it out.", name)
        return body

    def sampling_params(self, model_defaults: Mapping[str, Any]) -> SamplingParams:
        values = {
            **model_defaults,
            **self.model_dump(include=set(_SamplingFields.model_fields), exclude_none=True),
        }
        if self.logit_bias:
            values["logit_bias"] = {
                token: min(max(bias, -_BIAS_LIMIT), _BIAS_LIMIT) for token, bias in self.logit_bias.items()
            }
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        return SamplingParams(**self._with_own_fields(values))

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add the sampling options that each endpoint spells in its own way."""
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        batch: list[Any] = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        return [batch] if not batch or isinstance(batch[0], int) else batch

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"logprobs": self.logprobs}


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _settle(self) -> "ChatRequest":
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        if self.tools and self.tool_choice != "none":
            raise ApiError(
                400,
                'This server does not parse tool calls. Leave out tools, or set tool_choice to "none".',
                "tools",
            )
        return self

    def _with_own_fields(self, values: dict[str, Any]) -> dict[str, Any]:
        # A chat has no default limit on its length.
        return {"max_tokens": None, **values, "logprobs": self.top_logprobs if self.logprobs else None}
