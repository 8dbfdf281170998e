"""How each byte-level vocabulary cuts text into words, by the name that llama.cpp's converter gives it."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is a token is not built from merges
    composes: bool = False  # text is first brought into Unicode's form NFC
    adds_bos: bool = False  # where the file does not say


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _gpt4(digits: str) -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(ending: str, digits: str) -> tuple[str]:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_NAMES = {
    ("gpt-2", "phi-2", "olmo"): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer((_ONE_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer(_gpt4(_THREE_DIGITS), True, adds_bos=True),
    ("dbrx", "smaug-bpe"): PreTokenizer(_gpt4(_THREE_DIGITS)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(_gpt4(_ONE_DIGIT), composes=True),
    ("tekken", "pixtral"): PreTokenizer(_by_case("", _ONE_DIGIT), True, adds_bos=True),
    ("gpt-4o",): PreTokenizer(_by_case(f"{_ENDINGS}?", _THREE_DIGITS)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _NAMES.items() for name in names}
