"""Fits a model to its GPU: what lives in the host, how large a step is, and how long a context.

Each sacrifice is made only where the cheaper ones before it are not enough. None changes the arithmetic.

    1. tables and idle towers go to the host    costs next to nothing
    2. steps get smaller                        costs some throughput
    3. the context gets shorter, to 64K         unless max_model_len is given
    4. experts go to the host                   costs a transfer for each one that the GPU lacks
    5. the context gets shorter, to 8K
    6. dense layers go to the host              costs a transfer of each, every step
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from snugllm._config.media import MAX_TOKENS, MediaSpec
from snugllm._config.offload import NO_OFFLOAD, Offload
from snugllm._config.options import EngineOptions
from snugllm._errors import ConfigError
from snugllm._kv_cache.capacity import format_bytes, longest_request
from snugllm._kv_cache.layout import TOKEN_GRAIN
from snugllm._runner.accounting import Accountant
from snugllm._runner.budget import Budget, GpuMemory
from snugllm._runner.protocol import RunnerSetup

_AGENT_CONTEXT = 65_536  # what a coding agent needs
_CHAT_CONTEXT = 8_192
LARGEST_STEP = 256, 8192  # requests and tokens
_STEPS = (*LARGEST_STEP, 2**28), (128, 4096, 2**27), (64, 2048, 2**26), (32, 1024, 2**26)  # and scratch bytes
_STREAMING_STEP = 32, 2048, 2**26  # every chunk fetches all offloaded weights, so it should not be short
_CACHE_PER_STEP_BYTE = 8  # a step may take a ninth of what it shares with the cache
_CACHE_PER_IDLE_BYTE = 4  # idle weights leave where that gives the cache a quarter more


class Fitter:
    """`wanted` has the default step and the longest context. What the options fix stays fixed."""

    def __init__(self, wanted: RunnerSetup, options: EngineOptions, gpu: GpuMemory) -> None:
        self._wanted, self._options, self._gpu = wanted, options, gpu
        self._accountant = Accountant(wanted)
        share = options.gpu_memory_utilization if wanted.kv_cache_memory_bytes is None else 1
        self._usable = min(int(gpu.total * share), gpu.free)

    def fit(self) -> RunnerSetup:
        """With its budget. Its `max_model_len` is the longest that fits, up to the one wanted."""
        setup = self._choose()
        budget = self._budget(replace(setup, max_model_len=2))
        if not self._holds(replace(setup, kv_cache_memory_bytes=None), min(setup.max_model_len, TOKEN_GRAIN)):
            knob = "gpu_memory_utilization" if self._options.cpu_offload_gb is None else "cpu_offload_gb"
            given = [
                name for name in ("max_num_batched_tokens", "max_num_seqs") if getattr(self._options, name)
            ]
            given += ["max_loras", "max_lora_rank"] if setup.lora else []
            lower = f"lower {' or '.join(given)}, " if given else ""
            raise ConfigError(
                f"Nothing is left for the cache. The engine may use {format_bytes(self._usable)} of the GPU, "
                f"and needs: {budget.describe()}. Raise {knob} or tensor_parallel_size, {lower}"
                "or use a smaller model."
            )
        if not self._host_holds(setup.offload):
            raise ConfigError(
                f"This model needs {format_bytes(budget.in_host)} of host memory for what is not on the GPU, "
                f"and {format_bytes(self._gpu.host_available)} can be spared. Close other programs, "
                f"{'lower kv_offloading_size, ' if setup.host_slabs else ''}"
                "or use a smaller or more quantized model."
            )
        if setup.kv_cache_memory_bytes is None:
            setup = replace(setup, max_model_len=self._longest(setup))
        return replace(setup, budget=self._budget(setup))

    def _longest(self, setup: RunnerSetup) -> int:
        """A longer context also takes larger tables and buffers, and so leaves a smaller cache."""
        lengths, layout = range(1, setup.max_model_len + 1), setup.layout

        def filling_slabs(length: int) -> int:
            return longest_request(layout, layout.slabs_per_request(length) + 1, setup.max_model_len)

        return filling_slabs(
            bisect_right(lengths, False, key=lambda n: not self._holds(setup, filling_slabs(n)))
        )

    def _choose(self) -> RunnerSetup:
        wanted, asked = self._wanted, self._options.cpu_offload_gb
        if self._gpu.unified:  # the host's memory is the GPU's
            return self._with_step(wanted)
        if asked is not None:
            return self._with_step(replace(wanted, offload=self._offload_freeing(asked * 2**30)))

        setup = self._with_step(replace(wanted, offload=self._idle_weights()))
        long, short = (min(wanted.max_model_len, length) for length in (_AGENT_CONTEXT, _CHAT_CONTEXT))
        fixed = self._options.fixed_model_len
        if wanted.spec.experts and not self._holds(setup, fixed or long):
            setup = replace(self._step(setup, *_STREAMING_STEP), offload=self._all_experts())
            if self._holds(setup, fixed or long):
                return self._offloaded_for(fixed or long)
        # Dense layers leave only so that the model can start, never for a larger cache alone.
        starts = self._holds(replace(setup, kv_cache_memory_bytes=None), short)
        return setup if starts else self._offloaded_for(fixed or short)

    def _idle_weights(self) -> Offload:
        accountant, offload = self._accountant, NO_OFFLOAD
        for name, size in ("tables", accountant.table_bytes), ("towers", accountant.tower_bytes):
            setup, more = replace(self._wanted, offload=offload), replace(offload, **{name: True})
            little = self._budget(setup).cache < _CACHE_PER_IDLE_BYTE * size
            gains = self._spare(setup) < 0 or (little and setup.kv_cache_memory_bytes is None)
            if size and gains and self._host_holds(more):
                offload = more
        return offload

    def _offloaded_for(self, length: int) -> RunnerSetup:
        """With room for a whole chunk beside the context, since each chunk fetches the weights anew."""
        setup = self._step(self._wanted, *_STREAMING_STEP)
        lacking = -self._spare(replace(setup, max_model_len=length), setup.max_num_batched_tokens)
        return replace(setup, offload=self._offload_freeing(lacking))

    def _all_experts(self) -> Offload:
        return replace(self._all_idle(), expert_layers=len(self._wanted.spec.layers), expert_slots=1)

    def _all_idle(self) -> Offload:
        return Offload(tables=self._accountant.table_bytes > 0, towers=self._accountant.tower_bytes > 0)

    def _offload_freeing(self, size: float) -> Offload:
        """The cheapest that frees this much of the GPU and fits in the host. Failing that, the nearest."""
        choices, freed = list(self._offloads()), self._accountant.freed_bytes
        enough = [offload for offload in choices if freed(offload) >= size] or [max(choices, key=freed)]
        return next(filter(self._host_holds, enough), min(enough, key=self._accountant.host_bytes))

    def _offloads(self) -> Iterator[Offload]:
        """Cheapest first. Slots do the most good spread over all layers, which takes the most host memory."""
        spec, offload = self._wanted.spec, self._all_idle()
        yield from (NO_OFFLOAD, replace(offload, towers=False), offload)
        if spec.experts:
            for layers in range(len(spec.layers), 0, -1):
                for slots in range(spec.experts.count - 1, 0, -1):
                    yield replace(offload, expert_layers=layers, expert_slots=slots)
            offload = self._all_experts()
        yield from (replace(offload, dense_layers=count) for count in range(1, len(spec.layers) + 1))

    def _with_step(self, setup: RunnerSetup) -> RunnerSetup:
        """The largest step that leaves the cache its share, and any size that was asked for."""
        fixed = setup.kv_cache_memory_bytes or self._options.fixed_model_len
        for step in _STEPS:
            setup = self._step(setup, *step)
            budget = self._budget(replace(setup, max_model_len=1))
            cost = budget.buffers + budget.activations
            modest = setup.kv_cache_memory_bytes or budget.cache >= _CACHE_PER_STEP_BYTE * cost
            if modest and (not fixed or self._spare(setup) >= 0):
                break
        if setup.offload.expert_layers or setup.offload.dense_layers:
            return self._step(setup, *max(step, _STREAMING_STEP))
        return setup

    def _step(self, setup: RunnerSetup, seqs: int, tokens: int, scratch_bytes: int) -> RunnerSetup:
        if setup.placement.hosts > 1:  # hosts must agree, whatever their GPUs
            return setup
        seqs, tokens = step_limits(self._options, setup.media, seqs, tokens)
        return replace(setup, max_num_seqs=seqs, max_num_batched_tokens=tokens, scratch_bytes=scratch_bytes)

    def _budget(self, setup: RunnerSetup) -> Budget:
        return self._accountant.budget(setup, self._usable)

    def _holds(self, setup: RunnerSetup, length: int) -> bool:
        return self._spare(replace(setup, max_model_len=length)) >= 0

    def _host_holds(self, offload: Offload) -> bool:
        return self._accountant.host_bytes(offload) <= self._gpu.host_available

    def _spare(self, setup: RunnerSetup, chunk: int = 1) -> int:
        """What is left beside the cache that was asked for, or else one request of the greatest length."""
        slabs = setup.layout.slabs_per_request(setup.max_model_len, chunk) + 1
        return self._budget(setup).cache - (setup.kv_cache_memory_bytes or slabs * setup.layout.slab_bytes)


def describe_offload(setup: RunnerSetup) -> str:
    offload, spec = setup.offload, setup.spec
    parts = ["the embedding table"] * offload.tables + ["the towers"] * offload.towers
    if spec.experts and offload.expert_layers:
        held = f"the GPU keeps the {offload.expert_slots} most used of each {spec.experts.count}"
        parts.append(f"the experts of {offload.expert_layers} layers ({held})")
    if offload.dense_layers:
        parts.append(f"{offload.dense_layers} of the {len(spec.layers)} layers")
    return ", ".join(parts)


def step_limits(options: EngineOptions, media: MediaSpec, seqs: int, tokens: int) -> tuple[int, int]:
    """The options' limits, or else these. An input that no chunk may cut then fits beside every decode."""
    seqs = options.max_num_seqs or seqs
    tokens = options.max_num_batched_tokens or max(
        tokens, seqs, *(MAX_TOKENS[kind] + seqs for kind in media.whole_kinds)
    )
    return min(seqs, tokens), tokens
