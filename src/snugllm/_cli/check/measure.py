"""Runs one set of weights on one cache after another, and compares each with the first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snugllm._cli.check.recall import Quiz
from snugllm._cli.check.report import Accuracy
from snugllm._kv_cache.layout import CacheLayout
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.reference.adjust import capped
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.logits import row_slices
from snugllm._runner.torch_runner import TorchRunner

_STEP_ROWS = 256


class Meter:
    """The serving runner, with one request in its pool. Every key and value is read back from the cache."""

    def __init__(self, setup: RunnerSetup, sequences: list[list[int]], quiz: Quiz | None) -> None:
        self._sequences, self._quiz = sequences, quiz
        lengths = [*map(len, sequences), len(quiz.token_ids) if quiz else 0]
        self.tokens_per_layout, self._length = sum(lengths), max(lengths)
        self._setup = replace(
            setup,
            max_model_len=self._length,
            max_num_seqs=_STEP_ROWS,
            max_num_batched_tokens=_STEP_ROWS,
            kv_cache_memory_bytes=self._slabs(setup.layout) * setup.layout.slab_bytes,
            enforce_eager=True,
        )
        self._runner = TorchRunner(self._setup)
        # Logits would take a megabyte a token, so the first layout's are worked out again from these.
        self._baseline_states: list[Tensor] = []

    @torch.inference_mode()
    def measure(self, layout: CacheLayout, advance: Callable[[int], object]) -> Accuracy:
        """The first call sets the baseline. `advance` hears of the tokens done."""
        if layout != self._setup.layout:
            self._setup = replace(self._setup, layout=layout)
            self._runner.change_cache(layout, self._slabs(layout))
        self._runner.pool.reserve_first_slot(self._length, _STEP_ROWS)

        figures: list[Tensor] = []
        for index, sequence in enumerate(self._sequences):
            states = self._states(sequence, advance)[:-1]
            if index == len(self._baseline_states):
                self._baseline_states.append(states.cpu())
            figures += self._compare(states, self._baseline_states[index].to(states.device), sequence[1:])
        kl, same_top, surprise = torch.cat(figures, dim=1).double().cpu()
        return Accuracy(
            mean_kl=_finite(kl.mean()),
            p99_kl=_finite(kl.quantile(0.99)),
            same_top_token=float(same_top.mean()),
            perplexity=_finite(surprise.mean().exp()),
            recalled=self._recall(self._quiz, advance) if self._quiz else [],
        )

    def close(self) -> None:
        self._runner.close()

    def _slabs(self, layout: CacheLayout) -> int:
        return layout.slabs_per_request(self._length, _STEP_ROWS) + 1

    def _states(self, sequence: list[int], advance: Callable[[int], object]) -> Tensor:
        """Each token reads the cache as it would while decoding.

        Without the GPU's kernels a chunk does the same sums sooner, unless it reads its own tokens precisely.
        """
        recent = any(group.format.recent_tokens for group in self._setup.layout.groups)
        decoding = recent or self._setup.backend == "TRITON_ATTN"
        runner, device, states = self._runner, self._setup.device, []
        for start in range(0, len(sequence), _STEP_ROWS):
            ids = torch.tensor(sequence[start : start + _STEP_ROWS], dtype=torch.int32, device=device)
            positions = torch.arange(start, start + len(ids), dtype=torch.int32, device=device)
            chunks = () if decoding else (Chunk(0, 0, start, len(ids)),)
            states.append(
                runner.model.forward(InputBatch(ids, ids * 0, positions, runner.pool.caches, chunks))
            )
            advance(len(ids))
        return torch.cat(states)

    def _compare(self, states: Tensor, baseline: Tensor, targets: list[int]) -> Iterator[Tensor]:
        """For each position: the KL, whether the top tokens agree, and the next token's surprise."""
        next_ids = torch.tensor(targets, device=states.device)[:, None]
        for part in row_slices(len(states), self._setup.spec.vocab_size):
            found, expected = self._logprobs(states[part]), self._logprobs(baseline[part])
            kl = (expected.exp() * (expected - found)).sum(-1).clamp(min=0)
            same_top = (found.argmax(-1) == expected.argmax(-1)).float()
            yield torch.stack([kl, same_top, -found.gather(1, next_ids[part])[:, 0]])

    def _recall(self, quiz: Quiz, advance: Callable[[int], object]) -> list[bool]:
        states = self._states(quiz.token_ids, advance)
        return [
            self._logprobs(states[answer.start - 1 : answer.stop - 1]).argmax(-1).tolist()
            == quiz.token_ids[answer.start : answer.stop]
            for answer in quiz.answers
        ]

    def _logprobs(self, states: Tensor) -> Tensor:
        return capped(self._runner.model.logits(states), self._setup.spec.logit_cap).log_softmax(-1)


def _finite(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None
