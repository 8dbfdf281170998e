"""Text from a growing sequence of tokens."""

from hypothesis import given
from hypothesis import strategies as st

from snugllm._frontend.output.detokenizer import Detokenizer


@given(st.text(max_size=20), st.sets(st.integers(0, 80)))
def test_any_split_of_the_bytes_streams_whole_characters(text, cuts):
    data, borders = text.encode(), [0, *sorted(cuts), None]
    pieces = {i: data[borders[i] : borders[i + 1]] for i in range(len(borders) - 1)}
    detokenizer = Detokenizer(pieces)

    for token in pieces:
        detokenizer.extend([token])
        assert text.startswith(detokenizer.text)

    assert detokenizer.text == text


def test_bytes_that_are_not_utf8_hold_nothing_up():
    detokenizer = Detokenizer({0: b"\xf0\x9f", 1: b"ok"})

    detokenizer.extend([0, 1])

    assert detokenizer.text == "\ufffdok"


@given(
    st.lists(st.text("abé", max_size=3), max_size=10),
    st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_and_nothing_settled_is_taken_back(pieces, stops, keep_stop):
    whole = "".join(pieces)
    found = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    end, start = min(found, default=(None, None))
    expected = whole[: end if keep_stop else start]
    detokenizer = Detokenizer({i: piece.encode() for i, piece in enumerate(pieces)}, stops, keep_stop)

    for token in range(len(pieces)):
        if detokenizer.extend_until_stop(token):
            break
        assert expected.startswith(detokenizer.settled_text)

    assert detokenizer.text == expected


def test_only_a_possible_start_of_a_stop_is_held_back():
    detokenizer = Detokenizer({0: b"one <e", 1: b"x"}, ["<end>"])

    detokenizer.extend_until_stop(0)
    assert detokenizer.settled_text == "one "
    detokenizer.extend_until_stop(1)
    assert detokenizer.settled_text == "one <ex"
