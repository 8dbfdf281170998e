"""Cuts each step into passes of a few fixed shapes, all of which are compiled at start-up.

Prompts run first, in wide tiles, and only through the layers that write the cache. Each token that needs
logits then runs through the whole model as a tile of width 1, whether it is a decode or a prompt's last.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from snugllm._config.model.split import Share
from snugllm._errors import ConfigError
from snugllm._jax.attention import WORD_BYTES
from snugllm._jax.model import Model
from snugllm._jax.platform import mesh_for, spare_bytes
from snugllm._jax.programs import OWN, SAME, precompiled, program, zeros
from snugllm._jax.sampler import Sampler, in_batches
from snugllm._kv_cache.layout import NULL_SLAB
from snugllm._runner.deferral import Deferral, Wait
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import Arrival, Ints, Logprobs, Sampling, Step, StepResult, TokenMasks
from snugllm._weights.cache_scales import read_cache_scales

logger = logging.getLogger(__name__)

_PROMPT_WIDTH = 64
_PROMPT_BUCKETS = (4, 32)  # tiles in a pass
_DECODE_BUCKETS = (8, 32, 128)
_TABLE_UPDATES = 256  # in one call
_HEADER = 3  # a tile's slot, start and end come before its tokens

Pending = Callable[[], Logprobs]


class JaxRunner:
    """Owns the weights, the cache and the sampling state of all devices. `submit` only queues work."""

    _pool: Array
    _tables: Array  # [groups, slots, columns]
    _sampler: Sampler

    def __init__(self, setup: RunnerSetup) -> None:
        _refuse_cache_scales(setup)
        self._setup, self._mesh = setup, mesh_for(setup.device, setup.placement.ranks)
        self._spare_slot = setup.max_num_seqs  # for padding. Its table points at the null slab
        self._prompt_buckets = _needed(_PROMPT_BUCKETS, -(-setup.max_num_batched_tokens // _PROMPT_WIDTH))
        self._decode_buckets = _needed(_DECODE_BUCKETS, setup.max_num_seqs)
        self._deferral = Deferral()
        self._read_slab, self._write_slab, self._set_cells = (
            change.on(self._mesh) for change in (_read_slab, _write_slab, _set_cells)
        )
        try:
            self._model = Model(setup, self._mesh)
            budget = setup.kv_cache_memory_bytes or spare_bytes(setup, self._mesh, self._decode_buckets[-1])
            self.num_slabs = max(setup.layout.slabs_in(budget), 1)
            started = time.monotonic()
            jax.block_until_ready(precompiled(self._open))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ConfigError(
                f"The weights and the cache do not fit in the {setup.device} device's memory. "
                "Lower kv_cache_memory_bytes, or raise tensor_parallel_size."
            ) from error
        logger.info("Compiled and ran every shape of step in %.1f s.", time.monotonic() - started)

    def submit(self, step: Step) -> Wait:
        self._replace_lost_state()
        for arrival in step.arrivals:
            self._sampler.admit(arrival)
        sources = [self._read_slab(self._pool, slab) for slab in step.slab_copies[:, :1]]
        for slab, words in zip(step.slab_copies[:, 1:], sources, strict=True):
            self._pool = self._write_slab(self._pool, slab, words)
        for updates in in_batches(step.table_updates, _TABLE_UPDATES):
            self._tables = self._set_cells(self._tables, updates)

        firsts = step.counts.cumsum() - step.counts

        def tiles(chunk: int, begin: int, end: int, width: int) -> Ints:
            token_ids = step.token_ids[firsts[chunk] + begin : firsts[chunk] + end]
            return _tiles(step.slots[chunk], step.starts[chunk] + begin, token_ids, width)

        done, scorings = np.zeros_like(step.counts), []
        for scoring in step.scorings:
            done[scoring.chunk] = len(scoring.targets)
            scored = tiles(scoring.chunk, 0, len(scoring.targets), 1)
            scorings.append(list(self._score(scored, scoring.targets, scoring.top)))
        ends = step.counts - step.samples
        if prompts := [
            tiles(c, done[c], ends[c], _PROMPT_WIDTH) for c in np.flatnonzero(done < ends).tolist()
        ]:
            for _, _, inputs in self._passes(np.vstack(prompts), self._prompt_buckets):
                self._forward(inputs, self._model.writing_layers)

        positions = step.starts + step.counts
        lasts = np.column_stack(
            [step.slots, positions - 1, positions, step.token_ids[firsts + step.counts - 1]]
        )
        passes = list(self._passes(lasts[step.samples], self._decode_buckets))
        logits = [self._model.logits(self._forward(inputs, self._model.layers)) for _, _, inputs in passes]
        top = int(self._sampler.tops[step.slots[step.samples]].max(initial=-1))

        def sample(masks: TokenMasks | None) -> Wait:
            sampled: list[tuple[Array, int]] = []
            logprobs: list[Pending] = []
            for first, count, inputs in passes:
                own, own_masks = logits.pop(0), masks and replace(masks, rows=masks.rows - first)
                sampled.append((self._sampler.sample(own, inputs[:, 0], inputs[:, 2], own_masks), count))
                if top >= 0:
                    logprobs.append(self._sampler.score(own, sampled[-1][0], count, top))
            return partial(result, sampled, logprobs)

        def result(sampled: list[tuple[Array, int]], logprobs: list[Pending]) -> StepResult:
            token_ids = np.concatenate([np.zeros(0, np.int32), *(np.asarray(ids)[:n] for ids, n in sampled)])
            return StepResult(
                token_ids[:, None], _joined(logprobs) if logprobs else None, tuple(map(_joined, scorings))
            )

        return self._deferral.sample_when_ready(step, sample)

    def drafts(self) -> Ints:
        raise AssertionError("Start-up refuses speculation on this runtime.")

    def mask_memory(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        return np.empty(shape, np.uint8)

    def sample(self, masks: TokenMasks) -> None:
        self._deferral.give(masks)

    def close(self) -> None:
        if hasattr(self, "_pool"):
            del self._deferral, self._model, self._sampler, self._pool, self._tables

    def _passes(self, tiles: Ints, buckets: Sequence[int]) -> Iterator[tuple[int, int, Ints]]:
        """Each pass's first tile, how many it takes, and those tiles padded to a bucket."""
        for first in range(0, len(tiles), buckets[-1]):
            own = tiles[first : first + buckets[-1]]
            inputs = np.zeros((_needed(buckets, len(own))[-1], tiles.shape[1]), np.int32)
            inputs[:, :_HEADER] = self._spare_slot, 0, 1
            inputs[: len(own)] = own
            yield first, len(own), inputs

    def _forward(self, inputs: Ints, layers: Sequence[tuple[Callable[..., Any], Any]]) -> Any:
        stream, step = self._model.embed(self._sampler.slots.last_sampled, inputs)
        for layer, weights in layers:
            self._pool, stream = layer(self._pool, weights, self._tables, step, stream)
        return stream

    def _score(self, tiles: Ints, targets: Ints, top: int) -> Iterator[Pending]:
        for first, count, inputs in self._passes(tiles, self._decode_buckets):
            logits = self._model.logits(self._forward(inputs, self._model.layers))
            yield self._sampler.score(
                logits, np.resize(targets[first : first + count], len(inputs)), count, top
            )

    def _replace_lost_state(self) -> None:
        """Ctrl-C can fall between donating an array and keeping the new one. The engine then restarts."""
        state = self._pool, self._tables, *self._sampler.slots
        if any(isinstance(array, Array) and array.is_deleted() for array in state):
            for array in state:
                array.delete()  # two pools would not fit
            self._start_empty()

    def _start_empty(self) -> None:
        setup, layout, slots = self._setup, self._setup.layout, self._spare_slot + 1
        columns = max(group.slabs_for(setup.max_model_len) for group in layout.groups)
        self._pool = zeros(self._mesh, (self.num_slabs, layout.slab_bytes // WORD_BYTES), "uint32", OWN)
        self._tables = zeros(self._mesh, (len(layout.groups), slots, columns), "int32")
        self._sampler = Sampler(self._mesh, slots, setup.spec.vocab_size)

    def _open(self) -> Any:
        """Make the pool and the sampler, and call every program with every shape that a step can give it."""
        setup, slot = self._setup, self._spare_slot
        self._start_empty()
        zero = np.zeros(1, np.int32)
        masks = TokenMasks(zero, np.ones((1, setup.spec.vocab_size), np.uint8), np.zeros((1, 3), np.int32))
        every_stage = Sampling(temperature=1, min_tokens=1, logprobs=0)
        for samples, buckets in (False, self._prompt_buckets), (True, self._decode_buckets):
            for count in buckets:
                ones = np.ones(count, np.int32)
                step = Step(
                    slots=ones * slot,
                    starts=ones * 0,
                    counts=ones,
                    samples=np.full(count, samples),
                    token_ids=ones * 0,
                    table_updates=np.array([[0, slot, 0, NULL_SLAB]], np.int32),
                    slab_copies=np.full((1, 2), NULL_SLAB, np.int32),
                    arrivals=(Arrival(slot, every_stage, zero, 1),),
                    awaits_masks=True,
                )
                self.submit(step)
                self.sample(masks)
        self._sampler.admit(Arrival(slot, Sampling(), zero, 1))
        return self._pool, self._sampler.slots


def _needed(buckets: Sequence[int], tiles: int) -> Sequence[int]:
    """The buckets up to the first that holds this many tiles."""
    return buckets[: 1 + sum(bucket < tiles for bucket in buckets)]


def _tiles(slot: int, start: int, token_ids: Ints, width: int) -> Ints:
    starts = np.arange(start, start + len(token_ids), width)
    ends = np.minimum(starts + width, start + len(token_ids))
    padded = np.pad(token_ids, (0, -len(token_ids) % width)).reshape(-1, width)
    return np.column_stack([np.full_like(starts, slot), starts, ends, padded]).astype(np.int32)


def _joined(parts: list[Pending]) -> Logprobs:
    fields = ((part.token_ids, part.values, part.ranks) for part in (collect() for collect in parts))
    return Logprobs(*map(np.concatenate, zip(*fields, strict=True)))


def _refuse_cache_scales(setup: RunnerSetup) -> None:
    scalable = any(group.format.name == "fp8_e4m3" for group in setup.layout.groups)
    if scalable and setup.weights and read_cache_scales(setup.weights, Share(setup.whole_spec or setup.spec)):
        raise ConfigError(
            "The jax runtime does not apply this checkpoint's KV scales. "
            "Set kv_cache_dtype to fp8_per_token_head, which needs none."
        )


@program(OWN, SAME, outputs=OWN)
def _read_slab(pool: Array, slab: Array) -> Any:
    return jax.lax.dynamic_index_in_dim(pool, slab[0], keepdims=False)


@program(OWN, SAME, OWN, outputs=OWN, in_place=True)
def _write_slab(pool: Array, slab: Array, words: Array) -> Any:
    return jax.lax.dynamic_update_index_in_dim(pool, words, slab[0], axis=0)


@program(SAME, SAME, in_place=True)
def _set_cells(tables: Array, updates: Array) -> Array:
    groups, slots, columns, slabs = updates.T
    return tables.at[groups, slots, columns].set(slabs)
