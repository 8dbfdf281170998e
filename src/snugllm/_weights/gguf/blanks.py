"""Finds the runs of zeros that an unfinished download leaves, since tools make a file at its full size first.

Good files have zeros too: unused tokens, padding, a dead expert, a layer that a merge turned off. But those
are whole rows, and a download stops anywhere.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from snugllm._config.gguf.header import Header, StoredTensor
from snugllm._errors import ConfigError

Bytes = NDArray[np.uint8]

_LEAST_RUN = 2**14  # bytes: the smallest piece that download tools fetch
_LEAST_EDGE = 2**10  # at a tensor's edge, where the rest of a run lies in its neighbour
_PROBE = 64  # bytes that are looked at in each piece
_CHANCE_ZEROS = 32  # bytes with which a good row may begin or end
_UNTRAINED_WORDS = 32  # in a run. Llama 3 has eleven, for bytes that UTF-8 never uses
_WORD_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
_LAYER_OUTPUTS = ("attn_output.weight", "ffn_down.weight")
_ORDINARY = 1  # among the token types


def ends_blank(data: Bytes) -> bool:
    return not data[-_PROBE:].any()


def refuse_blanks(tensor: StoredTensor, data: Bytes, header: Header) -> None:
    """`data` is the tensor's bytes. `header` has the model's vocabulary."""
    if len(tensor.shape) > 1:
        blank = any(_is_hole(tensor, data, run, header) for run in _runs_of_zeros(data))
    else:
        blank = "norm" in tensor.name and tensor.name.endswith(".weight") and not data[-_LEAST_EDGE:].any()
    if blank:
        raise ConfigError(
            f"In {tensor.file}, {tensor.name} has a run of zeros, as in a download that did not finish. "
            "Download the file again."
        )


def _is_hole(tensor: StoredTensor, data: Bytes, run: range, header: Header) -> bool:
    row = tensor.row_bytes
    if _cuts_a_row(data, row, run.start) or _cuts_a_row(data[::-1], row, len(data) - run.stop):
        return True
    if tensor.name in _WORD_TABLES:
        return _words_among(header, slice(-(-run.start // row), run.stop // row)) > _UNTRAINED_WORDS
    if len(run) == len(data) and tensor.name.endswith(_LAYER_OUTPUTS):
        return False
    return len(run) > len(data) / 4 and "position_embd" not in tensor.name


def _cuts_a_row(data: Bytes, row: int, start: int) -> bool:
    """Whether zeros begin within a row, in columns that the row before it uses."""
    rest = -start % row
    return rest > _CHANCE_ZEROS and (start < row or bool(data[start - row : start - row + rest].any()))


def _words_among(header: Header, ids: slice) -> int:
    """Those that text is made of. Converters give some placeholders, such as <unused7>, the same type."""
    tokens, types = (header.arrays.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if tokens is None or types is None:
        return 0
    pairs = zip(tokens.items()[ids], types.items()[ids], strict=False)
    return sum(kind == _ORDINARY and not str(token).startswith(("<", "[")) for token, kind in pairs)


def _runs_of_zeros(data: Bytes) -> Iterator[range]:
    """The long ones. Only a probe that finds zeros is followed up, so good data is hardly touched."""
    if len(data) < _LEAST_EDGE:
        return
    stride, stop = _LEAST_RUN - _PROBE, 0
    probes = np.lib.stride_tricks.sliding_window_view(data, _PROBE)[::stride]
    places = (np.flatnonzero(~probes.any(1)) * stride).tolist()
    for place in [*places, len(data) - 1]:
        if place >= stop and not data[place]:
            start, stop = place - _leading_zeros(data[:place][::-1]), place + _leading_zeros(data[place:])
            if stop - start >= (_LEAST_RUN if start > 0 and stop < len(data) else _LEAST_EDGE):
                yield range(start, stop)


def _leading_zeros(data: Bytes) -> int:
    for start in range(0, len(data), _LEAST_RUN):
        if (piece := data[start : start + _LEAST_RUN]).any():
            return start + int(np.argmax(piece != 0))
    return len(data)
