"""Errors that a user can act on. Each message is one line that names the cause and the remedy.

Code tells them apart by type, never by their words. Each protocol maps the types to its own statuses.
"""


class ConfigError(ValueError):
    """The options, the model's files or the machine rule out starting the engine."""


class ReplyError(Exception):
    """Why a request gets no reply. `field` is the part of the request that is at fault, if one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class RequestError(ReplyError, ValueError):
    """One request is invalid. The engine and all other requests carry on."""


class ContextLengthError(RequestError):
    """The prompt leaves no room for a reply. An agent answers this by compacting its history."""

    prompt_tokens: int | None = None  # where they were counted to the end
    max_model_len = 0

    @classmethod
    def beyond(cls, max_model_len: int, prompt_tokens: int | None = None) -> "ContextLengthError":
        """Clients know a full context by the words "This model's maximum context length is"."""
        size = "is too long" if prompt_tokens is None else f"has {prompt_tokens} tokens"
        error = cls(
            f"The prompt {size}. This model's maximum context length is {max_model_len} tokens, including "
            "at least one output token. Shorten the prompt, or raise max_model_len."
        )
        error.prompt_tokens, error.max_model_len = prompt_tokens, max_model_len
        return error


class GrammarError(RequestError):
    """A schema or grammar cannot be compiled, or cannot be followed."""


class NotFoundError(RequestError):
    """The request names something that the server does not hold."""


class UnknownModelError(NotFoundError):
    """The request names a model that is not served."""


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


class ForbiddenError(RequestError):
    """A web page of another site sent the request."""


class TooLargeError(RequestError):
    """The request has more bytes or JSON values than the server reads."""


class UploadTimeoutError(RequestError):
    """The request's body did not arrive in time."""


class QueueFullError(ReplyError):
    """The same request may succeed shortly."""


class UnavailableError(ReplyError):
    """The server takes no more requests."""


class EngineError(ReplyError):
    """The engine failed on a valid request."""
