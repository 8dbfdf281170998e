"""Plants facts at several depths of a text, and asks for them at its end."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

from snugllm._errors import RequestError
from snugllm._frontend.text.tokenizer import Tokenizer

# By depth, as a share of the text: a name and its code.
_FACTS = {
    0.1: ("amber", "48213"),
    0.3: ("cedar", "90657"),
    0.5: ("jade", "17394"),
    0.7: ("maple", "65028"),
    0.9: ("slate", "32871"),
}
DEPTHS = tuple(_FACTS)


@dataclass(frozen=True)
class Quiz:
    """Holds the right answers too. A fact is recalled if the model would have written each of its tokens."""

    token_ids: list[int]
    answers: list[range]  # by depth, the positions of the code


def make_quiz(tokenizer: Tokenizer, sequences: list[list[int]], length: int) -> Quiz | None:
    """At most `length` tokens, filled with the sequences' text. None if the questions alone are longer."""
    special = set(tokenizer.all_special_ids)
    filler = [token for sequence in sequences for token in sequence if token not in special]
    count = length
    while count > 0:
        quiz = _quiz_around(tokenizer, list(islice(cycle(filler), count)))
        if len(quiz.token_ids) <= length:
            return quiz
        # Text that is decoded and encoded again may grow, so cut by the share that is too much.
        count = min(count * length // len(quiz.token_ids), count - 1)
    return None


def _quiz_around(tokenizer: Tokenizer, filler: list[int]) -> Quiz:
    cuts = [0, *(int(depth * len(filler)) for depth in DEPTHS), len(filler)]
    parts = [tokenizer.decode(filler[start:end]) for start, end in pairwise(cuts)]
    facts = [f"The code for {name} is {code}." for name, code in _FACTS.values()]
    notes = "".join(f"{part} {fact} " for part, fact in zip(parts, facts, strict=False)) + parts[-1]
    questions = [f"What is the code for {name}?" for name, _ in _FACTS.values()]
    questions[0] = f"{notes}\n{questions[0]}"
    turns = [
        {"role": role, "content": content}
        for question, fact in zip(questions, facts, strict=True)
        for role, content in (("user", question), ("assistant", fact))
    ]
    encode: Callable[[str], list[int]]
    try:
        text, encode = tokenizer.render_chat(turns, add_generation_prompt=False).text, tokenizer.encode_chat
    except RequestError:  # a base model has no template
        text, encode = "\n".join(turn["content"] for turn in turns), tokenizer.encode

    ids, answers = encode(text), []
    for _, code in _FACTS.values():
        start = text.rindex(code)
        # The space before the code may be a token of its own, or part of the code's first.
        before = encode(text[:start])
        first = len(before) - (ids[: len(before)] != before)
        answers.append(range(first, len(encode(text[: start + len(code)]))))
    return Quiz(ids, answers)
