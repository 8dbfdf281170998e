"""Turns capped logits into tokens and logprobs, by the rules and in the order of the torch sampler."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from snugllm._jax.programs import SAME, program, zeros
from snugllm._step import BAD_LOGITS, Arrival, Ints, Logprobs, TokenMasks

_MIN_TEMPERATURE = 1e-5
_NO_PENALTIES = (1.0, 0.0, 0.0)
_LOWEST_ALLOWED = -1e30
_DEVICE_TOP = 20  # a longer list of alternatives is ranked on the host
_EOS_REDIRECTS = 64  # in one call
_WEIGHT_BITS = 30  # those that may be set in a float32 from 0 to 1


class Slots(NamedTuple):
    """What stays on the device. A slot's rows of the last three are stale unless its request needs them."""

    last_sampled: Array
    tallies: Array  # 0 for a token not seen yet; else 1 plus the times it was generated
    biases: Array
    stops: Array


class Sampler:
    """Each stage is a program of its own, and runs only if some row needs it."""

    def __init__(self, mesh: Mesh, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        rows = (zeros(mesh, (slots, vocab_size), dtype) for dtype in ("int32", "float32", "bool"))
        self.slots = Slots(zeros(mesh, (slots,), "int32"), *rows)
        self._settings = np.zeros((slots, 4), np.float32)  # temperature, top_k, top_p, min_p
        self._penalties = np.zeros((slots, 3), np.float32)  # repetition, presence, frequency
        self._seeds = np.zeros(slots, np.uint64)
        self._adjusted = np.zeros(slots, np.bool_)
        self._banned_until = np.zeros(slots, np.int64)
        self.tops = np.full(slots, -1)  # the alternatives that each slot reports, or -1 for no logprobs
        self._slot, self._adjust, self._bequeath, self._mask, self._draw, self._record, self._score = (
            stage.on(mesh) for stage in (_slot, _adjust, _bequeath, _mask, _draw, _record, _score)
        )

    def admit(self, arrival: Arrival) -> None:
        slot, sampling, size = arrival.slot, arrival.sampling, self._vocab_size
        greedy = sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1
        top_k = sampling.top_k if 0 < sampling.top_k < size else 0
        self._settings[slot] = 0 if greedy else (sampling.temperature, top_k, sampling.top_p, sampling.min_p)
        self._seeds[slot] = sampling.seed % 2**64
        self.tops[slot] = -1 if sampling.logprobs is None else sampling.logprobs
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalties[slot] = penalties
        self._banned_until[slot] = arrival.prompt_length + sampling.min_tokens
        self._adjusted[slot] = bool(penalties != _NO_PENALTIES or sampling.logit_bias or sampling.min_tokens)
        if self._adjusted[slot]:
            tallies = np.bincount(arrival.token_ids[arrival.prompt_length :], minlength=size).astype(np.int32)
            tallies[np.unique(arrival.token_ids)] += 1
            biases = np.zeros(size, np.float32)
            biases[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            stops = np.isin(np.arange(size), list(sampling.stop_token_ids))
            self.slots = self._slot(self.slots, np.array(slot, np.int32), (tallies, biases, stops))

    def sample(self, logits: Array, slots: Ints, positions: Ints, masks: TokenMasks | None) -> Any:
        """The token at each position, or BAD_LOGITS. Masks of rows outside these logits are passed over."""
        raw = logits
        if (adjusted := self._adjusted[slots]).any():
            banned = positions < self._banned_until[slots]
            logits = self._adjust(logits, self.slots, slots, adjusted, banned, self._penalties[slots])
        if masks is not None and (own := (masks.rows >= 0) & (masks.rows < len(slots))).any():
            eos_redirects = masks.eos_redirects[own[masks.eos_redirects[:, 0]]]
            eos_redirects[:, 0] = masks.rows[eos_redirects[:, 0]]
            for batch in in_batches(eos_redirects, _EOS_REDIRECTS):
                logits = self._bequeath(logits, batch)
            bits = np.zeros((len(slots), -(-self._vocab_size // 8)), np.uint8)
            bits[masks.rows[own], : masks.bits.shape[1]] = masks.bits[own, : bits.shape[1]]
            logits = self._mask(logits, bits, np.isin(np.arange(len(slots)), masks.rows))
        if self._settings[slots, 0].any():
            seeds = self._seeds[slots].view(np.uint32).reshape(-1, 2)
            logits = self._draw(logits, self._settings[slots], seeds, positions)
        self.slots, token_ids = self._record(self.slots, slots, raw, logits)
        return token_ids

    def score(self, logits: Array, token_ids: Any, rows: int, top: int) -> Callable[[], Logprobs]:
        """Start on the logprobs of the first rows, and return a function that waits for them."""
        scored = self._score(logits, token_ids)
        if top > _DEVICE_TOP:  # at once, or a long prompt's logits would pile up on the device
            every, (own, _, ranks, totals) = np.asarray(logits), map(np.asarray, scored)
            ids = np.hstack([own[:, :1], np.argsort(-every, kind="stable")[:, :top].astype(np.int32)])
            scored = ids, np.take_along_axis(every, ids, axis=1) - totals, ranks

        def collect() -> Logprobs:
            ids, values, ranks = (np.asarray(part)[:rows] for part in scored[:3])
            return Logprobs(ids[:, : 1 + top], values[:, : 1 + top], ranks)

        return collect


def in_batches(rows: Ints, size: int) -> Iterator[Ints]:
    """Batches of one shape, for work that may be done twice: the last row fills the last batch."""
    for first in range(0, len(rows), size):
        yield rows.take(np.arange(first, first + size), axis=0, mode="clip")


@program(SAME, SAME, SAME, in_place=True)
def _slot(state: Slots, slot: Array, rows: tuple[Array, ...]) -> Slots:
    return Slots(
        state.last_sampled, *(all.at[slot].set(row) for all, row in zip(state[1:], rows, strict=True))
    )


@program(*[SAME] * 6)
def _adjust(
    logits: Array, state: Slots, slots: Array, adjusted: Array, banned: Array, penalties: Array
) -> Array:
    biased = jnp.where(banned[:, None] & state.stops[slots], -jnp.inf, logits + state.biases[slots])
    (repetition, presence, frequency), tallies = penalties.T[:, :, None], state.tallies[slots]
    damped = jnp.where(biased > 0, biased / repetition, biased * repetition)
    damped -= (tallies - 1) * frequency + (tallies > 1) * presence
    return jnp.where(adjusted[:, None], jnp.where(tallies > 0, damped, biased), logits)


@program(SAME, SAME)
def _bequeath(logits: Array, eos_redirects: Array) -> Array:
    rows, ends, closers = eos_redirects.T
    return logits.at[rows, closers].max(logits[rows, ends])


@program(SAME, SAME, SAME)
def _mask(logits: Array, bits: Array, masked: Array) -> Array:
    """A grammar outranks bans, or min_tokens could leave it with no token at all."""
    allowed = jnp.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little") > 0
    return jnp.where(
        masked[:, None], jnp.where(allowed, jnp.maximum(logits, _LOWEST_ALLOWED), -jnp.inf), logits
    )


@program(SAME, SAME, SAME, SAME)
def _draw(logits: Array, settings: Array, seeds: Array, positions: Array) -> Array:
    """Add Gumbel noise, after which the largest logit is a fair draw. Greedy rows stay as they are."""
    temperature, top_k, top_p, min_p = settings.T[:, :, None]
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, _MIN_TEMPERATURE)
    weights = jnp.exp(scaled)
    least = jnp.maximum(min_p, _cutoff(weights, jnp.ones_like(weights), top_k, top_k > 0))
    kept = jnp.where(weights >= least, weights, 0)
    nucleus = top_p * kept.sum(-1, keepdims=True)
    least = jnp.maximum(least, _cutoff(weights, kept, nucleus, (top_p < 1) & (temperature > 0)))

    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    noisy = jnp.where(weights >= least, scaled + jax.vmap(noise)(seeds, positions), -jnp.inf)
    return jnp.where(temperature > 0, noisy, logits)


def _cutoff(weights: Array, amounts: Array, target: Array, wanted: Array) -> Array:
    """The largest weight at and above which `amounts` reach the target. Found bit by bit, with no sort."""
    as_float = partial(lax.bitcast_convert_type, new_dtype=jnp.float32)

    def try_bit(index: Array, found: Array) -> Array:
        trial = found | 1 << _WEIGHT_BITS - 1 - index
        enough = jnp.where(weights >= as_float(trial), amounts, 0).sum(-1, keepdims=True) >= target
        return jnp.where(wanted & enough, trial, found)

    bits = lax.fori_loop(0, wanted.any() * _WEIGHT_BITS, try_bit, jnp.zeros(target.shape, jnp.int32))
    return jnp.minimum(as_float(bits), 1)


@program(*[SAME] * 4, outputs=(SAME, SAME), in_place=True)
def _record(state: Slots, slots: Array, raw: Array, logits: Array) -> tuple[Slots, Array]:
    """A failed row may run once more before the host learns of it, so it too leaves a real id."""
    token_ids = logits.argmax(-1).clip(0, logits.shape[1] - 1)
    tallies = state.tallies.at[slots, token_ids].set(jnp.maximum(state.tallies[slots, token_ids], 1) + 1)
    state = state._replace(last_sampled=state.last_sampled.at[slots].set(token_ids), tallies=tallies)
    sound = jnp.isfinite(logits.max(-1)) & ~jnp.isnan(raw).any(-1)
    return state, jnp.where(sound, token_ids, BAD_LOGITS)


@program(SAME, SAME)
def _score(logits: Array, token_ids: Array) -> tuple[Array, ...]:
    ids = jnp.hstack([token_ids.clip(0)[:, None], lax.top_k(logits, min(_DEVICE_TOP, logits.shape[1]))[1]])
    values, totals = jnp.take_along_axis(logits, ids, axis=1), jax.nn.logsumexp(logits, -1, keepdims=True)
    return ids, values - totals, (logits > values[:, :1]).sum(-1) + 1, totals
