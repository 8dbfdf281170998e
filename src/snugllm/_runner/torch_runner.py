"""The runner for PyTorch. On a GPU, `submit` only queues work: the host never waits inside it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugllm._config.model.split import Share
from snugllm._kv_cache.layout import CacheLayout
from snugllm._models.load import load_model
from snugllm._ops.cpu import fastest_ops
from snugllm._ops.interface import Ops
from snugllm._ops.ranks import ALONE, Ranks
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.sampling import NO_LOGPROBS
from snugllm._ops.transfer import Fence, download, fence, staging_bytes, upload
from snugllm._runner.calibration import calibrate
from snugllm._runner.capture import Work
from snugllm._runner.deferral import Deferral, Wait
from snugllm._runner.device import spare_host_bytes
from snugllm._runner.drafters.load import load_drafter
from snugllm._runner.forward import Forward, short_chunks, split_for_kv_sharing
from snugllm._runner.graphs import Graphs
from snugllm._runner.host_slabs import open_host_slabs
from snugllm._runner.latest import LatestTokens
from snugllm._runner.masks import DeviceMasks
from snugllm._runner.media import MediaRows
from snugllm._runner.memory import measure_cache_bytes, prepare_gpu, reserve_activations
from snugllm._runner.picker import Picker
from snugllm._runner.pool import Pool
from snugllm._runner.protocol import RunnerSetup
from snugllm._runner.sampling.logits import row_slices
from snugllm._runner.sampling.logprobs import LogprobsReport
from snugllm._runner.sampling.sampler import Sampler
from snugllm._step import Arrival, Ints, PromptScoring, Step, StepResult, TokenMasks
from snugllm._weights.cache_scales import CacheScales, read_cache_scales

_TRIAL_SLABS = 2  # while memory is measured, every table points at the null slab

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _on_its_device(
    method: Callable[Concatenate["TorchRunner", _P], _R],
) -> Callable[Concatenate["TorchRunner", _P], _R]:
    """The current GPU and inference mode are settings of a thread, and any thread may call."""

    def call(runner: "TorchRunner", /, *arguments: _P.args, **options: _P.kwargs) -> _R:
        with torch.inference_mode(), torch.cuda.device(runner.gpu):
            return method(runner, *arguments, **options)

    return call


class TorchRunner:
    """Owns the weights, the cache and the sampling state of one device."""

    @torch.inference_mode()
    def __init__(self, setup: RunnerSetup, ranks: Ranks = ALONE) -> None:
        self._setup = setup
        self._ranks = ranks
        self._device = torch.device(setup.device)
        self.gpu = torch.cuda.current_device() if self._device.type == "cuda" else -1  # -1 selects nothing
        dtype = getattr(torch, setup.dtype)
        budget = setup.kv_cache_memory_bytes
        start = prepare_gpu(setup) if self._device.type == "cuda" else 0
        self._ops = self._choose_ops()
        self._host_slabs = open_host_slabs(setup)
        whole_spec = setup.whole_spec or setup.spec
        self._cache_scales = self._read_cache_scales()
        self.media = MediaRows(setup, self._device, dtype) if setup.media.modalities else None
        self.model = load_model(
            whole_spec,
            setup.weights,
            self._ops,
            self._device,
            dtype,
            setup.seed,
            setup.streamed,
            ranks,
            setup.offload,
            setup.lora,
        )
        self.drafter, self._latest = load_drafter(setup, self.model, ranks), LatestTokens(self._ops, setup)
        self.forward = Forward(self.model, self.drafter, self._latest, setup)
        self.masks = DeviceMasks(setup.most_sampled_rows, setup.spec.vocab_size, self._device)
        self.sampler = Sampler(
            setup.max_num_seqs, setup.spec.vocab_size, setup.spec.logit_cap, self.masks.table, self._ops
        )
        self.picker = Picker(self.model, self.sampler, self.drafter, self._latest, ranks, setup)
        self.graphs: Graphs | None = None
        self._compiled_for: CacheLayout | None = None
        self._deferral = Deferral()
        self._drafts: tuple[Tensor, Fence] | None = None  # on their way to the host
        if budget is None:
            budget = ranks.least(self._measure_cache_bytes(start))
        self._open_pool(setup.layout.slabs_in(budget))
        reserve_activations(setup)
        calibrate(self.model, self.pool.caches, setup, ranks)

    @_on_its_device
    def change_cache(self, layout: CacheLayout, slabs: int) -> None:
        """Start again with an empty pool of another layout. The weights stay."""
        self.graphs = None
        del self.pool
        self._setup = replace(self._setup, layout=layout)
        self._cache_scales = self._read_cache_scales()
        self._open_pool(slabs)
        calibrate(self.model, self.pool.caches, self._setup, self._ranks)

    @property
    def num_slabs(self) -> int:
        return len(self.pool.slabs)

    @_on_its_device
    def submit(self, step: Step) -> Wait:
        if step.arrivals:
            self._admit(step.arrivals)
        if self.forward.adapters:
            self.forward.adapters.prepare(step)
        host, copies = self._host_slabs, step.host_copies
        is_loading = host.start(copies, self.pool.slabs) if host and copies else None
        self.pool.prepare(step)

        ends = step.counts.cumsum(dtype=np.int32)
        sampling_rows = ends[step.samples] - 1
        narrowed = short_chunks(step) < len(step.slots) and not step.scorings
        hidden = self._hidden_states(step, sampling_rows if narrowed else None)

        scorings = [self._score(hidden[ends[s.chunk] - step.counts[s.chunk] :], s) for s in step.scorings]
        if len(hidden) > len(sampling_rows) * (1 + step.drafts):
            hidden = hidden.index_select(0, upload(sampling_rows, self._device))
        finish_pick = self._start_pick(hidden, step.slots[step.samples])

        def sample(masks: TokenMasks | None) -> Wait:
            self.masks.load(masks)
            return partial(result, *finish_pick(), fence(self._device))

        def result(token_ids: Tensor, logprobs: LogprobsReport | None, wait: Fence) -> StepResult:
            wait()
            return StepResult(
                token_ids.numpy().copy(),
                None if logprobs is None else logprobs.collect(),
                tuple(scoring.collect() for scoring in scorings),
                loading=is_loading is not None and is_loading(),
            )

        return self._deferral.sample_when_ready(step, sample)

    def drafts(self) -> Ints:
        assert self._drafts is not None
        drafts, wait = self._drafts
        wait()
        return drafts.numpy().copy()

    @_on_its_device
    def mask_memory(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        return staging_bytes(shape, self._device)

    @_on_its_device
    def sample(self, masks: TokenMasks) -> None:
        self._deferral.give(masks)

    def close(self) -> None:
        if hasattr(self, "pool"):
            if self._host_slabs:
                self._host_slabs.close()
            self.graphs = self.media = self.drafter = None
            self._deferral = Deferral()
            del self._ops, self.model, self.forward, self._latest, self.pool
            del self.masks, self.sampler, self.picker
            if self._device.type == "cuda":
                torch.cuda.empty_cache()

    def _choose_ops(self) -> Ops:
        if self._setup.backend == "TRITON_ATTN":
            from snugllm._ops.gpu.info import GpuInfo
            from snugllm._ops.gpu.ops import TritonOps

            return TritonOps(replace(GpuInfo.of(self._device), scratch_bytes=self._setup.scratch_bytes))
        return fastest_ops(spare_host_bytes(self._setup)) if self._device.type == "cpu" else ReferenceOps()

    def _read_cache_scales(self) -> CacheScales:
        setup, ranks = self._setup, self._ranks
        if not setup.weights or all(group.format.name != "fp8_e4m3" for group in setup.layout.groups):
            return {}
        return read_cache_scales(
            setup.weights, Share(setup.whole_spec or setup.spec, ranks.count, ranks.index)
        )

    def _open_pool(self, slabs: int) -> None:
        """Kernels are tied to a pool's layout and graphs to its addresses, so both are made with it."""
        setup = self._setup
        self.pool = Pool(setup, slabs, self._cache_scales)
        if setup.backend == "TRITON_ATTN":
            from snugllm._runner.precompile import compile_kernels

            again = self._compiled_for is setup.layout
            if not again:
                compile_kernels(self.model, self.forward, self.sampler, self.pool.caches, setup)
                self._compiled_for = setup.layout
            if not setup.enforce_eager:
                self.graphs = Graphs(self.forward, self.picker, self.pool.caches, setup, again)

    def _measure_cache_bytes(self, start: int) -> int:
        self._open_pool(_TRIAL_SLABS)
        graphs, self.graphs = self.graphs, None  # their memory counts, but an eager step is the heavier
        budget = measure_cache_bytes(self._setup, start, lambda step: self.submit(step)(), self.media)
        del graphs, self.pool
        torch.cuda.empty_cache()
        return max(budget, self._setup.layout.slab_bytes)

    def _admit(self, arrivals: tuple[Arrival, ...]) -> None:
        self._latest.admit(arrivals)
        self.sampler.admit(*arrivals)
        if self.drafter:
            for arrival in arrivals:
                self.drafter.admit(arrival)

    def _hidden_states(self, step: Step, wanted: Ints | None) -> Tensor:
        """At least the `wanted` rows' states: theirs alone, or everyone's."""
        graphs = self.graphs
        if graphs and wanted is not None and self._setup.spec.shares_kv and not graphs.suit(step):
            # Launching the KV-shared layers takes far longer than running their few rows. So the chunks
            # only fill the cache, and a graph takes every row that goes on, from the first layer.
            chunks, going_on = split_for_kv_sharing(step)
            if len(going_on.slots) and graphs.suit(going_on):
                self._load_eagerly(chunks, wanted[:0])[1]()
                places = going_on.counts.cumsum(dtype=np.int32)[going_on.samples] - 1
                return graphs.load(going_on)[1]().index_select(0, upload(places, self._device))
        draft, run = graphs.load(step) if graphs and graphs.suit(step) else self._load_eagerly(step, wanted)
        if step.drafts:
            drafts = draft()
            self._drafts = (download(drafts), fence(self._device)) if step.awaits_masks else None
        return run()

    def _load_eagerly(self, step: Step, wanted: Ints | None) -> tuple[Work, Work]:
        batch = self.forward.load(step, self.pool.caches)
        if step.media and self.media:
            batch = self.media.add_to(batch, step, self.forward.adapters)
        if wanted is not None:
            batch = replace(batch, logit_rows=upload(wanted, self._device))
        return partial(self.forward.draft, batch), partial(self.forward.run, batch)

    def _start_pick(self, hidden: Tensor, slots: Ints) -> Callable[[], tuple[Tensor, LogprobsReport | None]]:
        """Queue the head. What is returned picks the new tokens, and leaves the last for the next step."""
        if not len(slots):
            return lambda: (torch.empty(0, 1, dtype=torch.int32), None)
        top = self.sampler.most_logprobs(slots)
        graphed = self.graphs.load_pick(hidden, slots, top) if self.graphs else None
        pick = graphed or self.picker.stages(hidden, upload(slots.astype(np.int64), self._device), top)
        pick.head()

        def finish() -> tuple[Tensor, LogprobsReport | None]:
            token_ids = download(pick.draw()[: len(slots)])
            return token_ids, None if top == NO_LOGPROBS else LogprobsReport(pick.score(), len(hidden), top)

        return finish

    def _score(self, hidden: Tensor, scoring: PromptScoring) -> LogprobsReport:
        spec, count = self._setup.spec, len(scoring.targets)
        top = min(scoring.top, spec.vocab_size)
        targets = upload(scoring.targets.astype(np.int32), self._device)
        tops = torch.full_like(targets, top, dtype=torch.int64)
        tables = (
            self._ops.logprobs(
                self.model.logits(hidden[part]), spec.logit_cap, targets[part], tops[part], top
            )
            for part in row_slices(count, spec.vocab_size)
        )
        return LogprobsReport(tables, count, top)
