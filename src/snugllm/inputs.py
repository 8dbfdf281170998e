"""The forms that a prompt can take."""

from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    """Text, which is tokenised and given the model's start token."""

    prompt: str
    cache_salt: NotRequired[str]  # only prompts with the same salt share cached prefixes


class TokensPrompt(TypedDict):
    """Token ids, which reach the model exactly as given."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only passed on to the output
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
