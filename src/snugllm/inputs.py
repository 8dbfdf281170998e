"""The forms that a prompt can take."""

from typing import Any, NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    """Text, which is tokenised and given the model's start token."""

    prompt: str
    cache_salt: NotRequired[str]  # only prompts with the same salt share cached prefixes
    multi_modal_data: NotRequired[dict[str, Any]]  # under "image" and "audio", one or a list
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


class TokensPrompt(TypedDict):
    """Token ids, which reach the model as given, but that the placeholders of media are widened."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only passed on to the output
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


PromptType = str | list[int] | TextPrompt | TokensPrompt
