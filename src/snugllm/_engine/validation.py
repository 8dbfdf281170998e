"""Refuses a bad request before it is queued. The server's front process runs the same check."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineRequest
from snugllm._errors import ContextLengthError, RequestError


@dataclass(frozen=True)
class RequestLimits:
    vocab_size: int
    max_model_len: int
    max_logprobs: int  # -1 is the whole vocabulary
    media: MediaLimits = field(default_factory=MediaLimits)


def validate_request(request: EngineRequest, limits: RequestLimits) -> None:
    """Raise RequestError if an engine with these limits cannot run the request."""
    length, sampling = len(request.prompt_token_ids), request.sampling
    if not length:
        raise RequestError("The prompt is empty. Give at least one token.")
    if length >= limits.max_model_len:
        raise ContextLengthError.beyond(limits.max_model_len, length)
    if request.max_tokens < 1:
        raise RequestError(f"max_tokens must be at least 1, not {request.max_tokens}.")
    limits.media.check(request.media)
    _check_ids("The prompt", request.prompt_token_ids, limits.vocab_size)
    _check_ids("logit_bias", sampling.logit_bias, limits.vocab_size)
    _check_ids("stop_token_ids", sampling.stop_token_ids, limits.vocab_size)
    most = limits.vocab_size if limits.max_logprobs < 0 else min(limits.max_logprobs, limits.vocab_size)
    for name, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
        if count is not None and not 0 <= count <= most:
            raise RequestError(
                f"{name} is {count}, but max_logprobs and the vocabulary allow 0 to {most}. Ask for fewer."
            )


def _check_ids(what: str, token_ids: Iterable[int], vocab_size: int) -> None:
    remedy = f"Use integers from 0 to {vocab_size - 1}."
    try:
        ids = array("i", token_ids)
    except (TypeError, OverflowError):
        raise RequestError(f"{what} holds something that is not a token id. {remedy}") from None
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{what} holds token id {token}, which is out of vocabulary. {remedy}")
