"""Logprobs of the model's own distribution: capped, but before any bias, penalty or temperature."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from snugllm._ops.transfer import download
from snugllm._step import Logprobs


class LogprobsReport:
    """Takes tables from `Ops.logprobs`, for one run of rows after another. Padding may follow the rows."""

    def __init__(self, tables: Iterable[Tensor], rows: int, top: int) -> None:
        self._parts, self._rows = [download(table[: 3 + 2 * top]) for table in tables], rows

    def collect(self) -> Logprobs:
        """Once the device has caught up."""
        table = np.hstack([part.numpy() for part in self._parts])[:, : self._rows]
        return Logprobs(table[1::2].T.copy(), table[2::2].T.copy().view(np.float32), table[0].copy())
