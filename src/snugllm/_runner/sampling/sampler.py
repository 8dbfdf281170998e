"""Keeps each slot's sampling settings on the device, where the same kernels serve any mix of them.

A row's token never depends on the other rows, and a draw depends only on the seed and the position. So
a request gets the same tokens from the same logits in any batch, and after any preemption.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from snugllm._ops.interface import Ops
from snugllm._ops.sampling import NO_LOGPROBS, MaskTable, SampleRows, SlotSettings
from snugllm._ops.transfer import upload, upload_into
from snugllm._runner.sampling.biases import list_biases
from snugllm._runner.sampling.logits import row_slices
from snugllm._step import Arrival, Ints, Sampling

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-5, 1e6
_GREEDY = Arrival(0, Sampling(), np.zeros(0, np.int32), 0)


class Sampler:
    """In order: the cap, logit_bias, min_tokens, penalties, masks, temperature, min_p, top_k and top_p.

    `sample`, `record` and `score` are device work alone. They also take the spare slot, which is greedy.
    """

    def __init__(self, slots: int, vocab_size: int, cap: float | None, masks: MaskTable, ops: Ops) -> None:
        self._vocab_size, self._cap, self._masks, self._ops = vocab_size, cap, masks, ops
        self._device = device = masks.bits.device
        self._biases: dict[int, Tensor] = {}
        # A row for each field of `SlotSettings`. All rows are aligned, so any engine gets the same kernels.
        columns = slots + 4 - slots % 4
        self._floats, self._ints = np.empty((6, columns), np.float32), np.empty((5, columns), np.int64)
        self._floats.T[:], self._ints.T[:] = self._fields(_GREEDY)
        self._on_device = torch.tensor(self._floats, device=device), torch.tensor(self._ints, device=device)
        tallies = torch.empty(slots + 1, vocab_size, dtype=torch.int16, device=device)
        self._settings = SlotSettings._make((*self._on_device[0], *self._on_device[1], tallies))

    def admit(self, *arrivals: Arrival) -> None:
        """All at once, since each launch costs more than the work on a request."""
        for arrival in arrivals:
            slot, sampling = arrival.slot, arrival.sampling
            self._biases.pop(slot, None)
            if sampling.logit_bias or sampling.min_tokens:
                self._biases[slot] = upload(list_biases(sampling, self._vocab_size), self._device)
            self._floats[:, slot], self._ints[:, slot] = self._fields(arrival)
        upload_into(self._on_device[0], self._floats)
        upload_into(self._on_device[1], self._ints)
        if penalized := [each for each in arrivals if each.sampling.penalties != _GREEDY.sampling.penalties]:
            self._start_tallies(penalized)

    def most_logprobs(self, slots: Ints) -> int:
        """The most alternatives that any of them reports, or NO_LOGPROBS."""
        return int(self._ints[-1, slots].max())

    def sample(self, logits: Tensor, slots: Tensor, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Pick each row's token from raw logits: an int32 id, or BAD_LOGITS. See `SampleRows`."""
        rows = SampleRows(slots, token_ids, positions, self._settings, self._masks, self._biases)
        return self._ops.sample(logits, self._cap, rows)

    def record(self, slots: Tensor, token_ids: Tensor) -> None:
        """Count the samples that were kept, [slots, 1 + drafts], towards the penalties."""
        self._ops.tally(self._settings, slots, token_ids)

    def score(self, logits: Tensor, slots: Tensor, token_ids: Tensor, most: int) -> Iterator[Tensor]:
        """The logprobs of those samples, for a `LogprobsReport`."""
        tops = self._settings.logprobs[slots[:, None].expand(token_ids.shape)].flatten()
        for part in row_slices(len(logits), 1 + most):
            yield self._ops.logprobs(logits[part], self._cap, token_ids.flatten()[part], tops[part], most)

    def _fields(self, arrival: Arrival) -> tuple[tuple[float, ...], tuple[int, ...]]:
        sampling, size, biases = arrival.sampling, self._vocab_size, self._biases.get(arrival.slot)
        temperature = min(sampling.temperature, _MOST_TEMPERATURE)
        top_k = sampling.top_k if 0 < sampling.top_k < size else size
        if temperature < _LEAST_TEMPERATURE:
            temperature, top_k = 1, 1
        return (temperature, sampling.top_p, sampling.min_p, *sampling.penalties), (
            top_k,
            (sampling.seed + 2**63) % 2**64 - 2**63,
            0 if biases is None else biases.data_ptr(),
            arrival.prompt_length + sampling.min_tokens,
            NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, size),
        )

    def _start_tallies(self, arrivals: Sequence[Arrival]) -> None:
        """From the tokens that these requests have so far."""
        slots, prompts, answers = np.array([arrival.slot for arrival in arrivals], np.int64), [], []
        for first, arrival in zip(slots * self._vocab_size, arrivals, strict=True):
            cells = arrival.token_ids.astype(np.int64) + first
            prompts.append(cells[: arrival.prompt_length])
            answers.append(cells[arrival.prompt_length :])
        tallies = self._settings.tallies.index_fill_(0, upload(slots, self._device), 0).view(-1)
        tallies.index_fill_(0, upload(np.concatenate(prompts), self._device), 1)
        if len(generated := np.concatenate(answers)):
            tallies.index_add_(0, upload(generated, self._device), tallies.new_full((len(generated),), 2))
