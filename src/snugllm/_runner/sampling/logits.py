"""Cuts work on whole rows of logits into slices."""

from collections.abc import Iterator

_SLICE_BYTES = 2**27


def row_slices(rows: int, vocab_size: int, bytes_per_logit: int = 16) -> Iterator[slice]:
    """Runs of rows that are short enough to keep temporaries small."""
    size = max(_SLICE_BYTES // (vocab_size * bytes_per_logit), 1)
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size))
