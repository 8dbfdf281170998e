"""Text from a growing sequence of tokens."""

from hypothesis import given
from hypothesis import strategies as st

from snugllm._frontend.output.detokenizer import Detokenizer
from snugllm._frontend.output.stop_strings import StopStrings


@given(st.text(max_size=20), st.sets(st.integers(0, 80)))
def test_any_split_of_the_bytes_streams_whole_characters(text, cuts):
    data, borders = text.encode(), [0, *sorted(cuts), None]
    pieces = {i: data[borders[i] : borders[i + 1]] for i in range(len(borders) - 1)}
    detokenizer, streamed = Detokenizer(pieces), ""

    for token in pieces:
        streamed += detokenizer.add([token])
        assert text.startswith(streamed)

    assert streamed == text


def test_bytes_that_are_not_utf8_hold_nothing_up():
    assert Detokenizer({0: b"\xf0\x9f", 1: b"ok"}).add([0, 1]) == "\ufffdok"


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
    watcher = StopStrings(stops, keep_stop)

    assert "".join(map(watcher.add, pieces)) + watcher.flush() == expected
    assert watcher.overrun == (0 if start is None else len(whole) - start)


def test_only_a_possible_start_of_a_stop_is_held_back():
    watcher = StopStrings(["<end>"])

    assert [watcher.add("one <e"), watcher.add("x")] == ["one ", "<ex"]
