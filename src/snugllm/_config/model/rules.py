"""What the readers of the libraries' quantization configs share."""

import re
from collections.abc import Callable, Iterable

from snugllm._config.model.fields import Fields
from snugllm._config.model.schemes import Rule, Scheme
from snugllm._errors import ConfigError

EMBEDDINGS = r".*\.embed_tokens"
LINEARS = rf"(?!{EMBEDDINGS})"
LINEARS_BUT_THE_HEAD = rf"{LINEARS}(?!lm_head)"


def group_size(config: Fields, default: int) -> int:
    """0 where a group is a whole row, which configs write as -1."""
    return max(config.count("group_size", default, least=-1), 0)


def block_size(config: Fields, name: str) -> tuple[int, int]:
    rows, columns = config.counts(name, 2)
    return rows, columns


def anywhere(pattern: str) -> str:
    """A rule matches from the start of a name, where some libraries search all of it."""
    return f".*?(?:{pattern})"


def all_but(config: Fields, name: str, scheme: Scheme) -> tuple[Rule, ...]:
    plain = listed_rule(config, name, lambda part: rf".*\b{re.escape(part)}\b", None)
    return plain, Rule(re.compile(LINEARS_BUT_THE_HEAD), scheme)


def listed_rule(config: Fields, name: str, pattern: Callable[[str], str], scheme: Scheme | None) -> Rule:
    return Rule(any_of(config, name, map(pattern, config.texts(name))), scheme)


def any_of(config: Fields, name: str, patterns: Iterable[str]) -> re.Pattern[str]:
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
    except re.error as error:
        raise config.invalid(name, f"made of valid regular expressions ({error.msg})") from error


def unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"This checkpoint is quantized with {what}, which is not supported. "
        "Use a W4A16, W8A16, FP8, NVFP4, AWQ, GPTQ, bitsandbytes or GGUF export, or the 16-bit original."
    )
