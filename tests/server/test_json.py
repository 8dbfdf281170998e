"""JSON is measured before it is read, and written in slices."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugllm._errors import RequestError
from snugllm._server import bounded_json, limits
from snugllm._server.json_text import long_json, to_json

TRICKY_TEXT = st.text('"\\[]{},é', max_size=6)


@given(TRICKY_TEXT, TRICKY_TEXT, st.booleans())
def test_nesting_is_measured_outside_strings_only(key, text, too_deep):
    value = text
    for level in range(limits.MAX_JSON_DEPTH + too_deep):
        value = [text, value] if level % 2 else {key: value}
    body = json.dumps(value, ensure_ascii=False).encode()

    if too_deep:
        with pytest.raises(RequestError, match="nested"):
            bounded_json.parse(body)
    else:
        assert bounded_json.parse(body) == value


@pytest.mark.parametrize(
    ("item", "count", "named"),
    [
        (b'"",', limits.MAX_JSON_PARTS, "strings"),
        (b"[[{}]],", limits.MAX_JSON_PARTS // 3 + 1, "lists"),
        (b"0,", limits.MAX_JSON_VALUES + 1, "values"),
    ],
)
def test_too_many_values_are_refused_unless_they_are_text(item, count, named):
    body = b"[" + item * count + b"0]"

    with pytest.raises(RequestError, match=named):
        bounded_json.parse(body)
    assert bounded_json.parse(json.dumps(body.decode()).encode()) == body.decode()


def test_other_encodings_are_measured_too():
    assert bounded_json.parse('["\u2122"]'.encode("utf-16")) == ["\u2122"]
    with pytest.raises(RequestError, match="nested"):
        bounded_json.parse(('["\u2122",' + "[" * 99).encode("utf-16"))


@pytest.mark.parametrize("length", [0, 1, 256, 257, 600])
def test_long_json_is_the_same_json(length):
    choices = [{"é": [{5: number} for number in range(length)], "none": None, "empty": {}}] * 2

    assert long_json({"choices": iter(choices)}) == to_json({"choices": choices})
