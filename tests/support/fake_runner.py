"""A runner with no model, whose pool records which prefix wrote each row. Any wrong read fails a test."""

import random
from dataclasses import replace

import numpy as np

from snugllm._config.cache_formats import FORMATS
from snugllm._kv_cache.layout import NULL_SLAB, CacheLayout, GroupLayout
from snugllm._step import BAD_LOGITS, LAST_SAMPLED, REJECTED, Logprobs, StepResult

VOCAB = 50
POISON = VOCAB - 1  # never sampled; where `poisonous`, every row from it onwards is NaN
_MODULUS = 2**61 - 1
_NAN = -2
_WIDTH = 4


def fake_layout(*groups, recent=None):
    """A layout from (window, slab tokens) pairs. With one more as `recent`, it has precise copies."""
    main = [
        GroupLayout((index,), 1, 16, 16, window, FORMATS["float32"], tokens)
        for index, (window, tokens) in enumerate(groups)
    ]
    if recent:
        copies = replace(main[0], window=recent[0], slab_tokens=recent[1], copies="recent")
        main += [copies, replace(copies, window=None, copies="sinks")]
    return CacheLayout(tuple(main), slab_bytes=1)


def _fold(digest, token):
    return (digest * 1_000_003 + token + 1) * 2_654_435_761 % _MODULUS


def _next_token(digest):
    return digest % POISON


def _score(digest):
    return -np.float32(digest % 1000)


def prefix_digests(tokens):
    digests = []
    for token in tokens:
        digests.append(_fold(digests[-1] if digests else 0, token))
    return digests


def expected_output(prompt, count, stop_token_ids=()):
    """What the fake model generates, worked out with no cache."""
    digest, output = prefix_digests(prompt)[-1], []
    while len(output) < count and not (output and output[-1] in stop_token_ids):
        output.append(_next_token(digest))
        digest = _fold(digest, output[-1])
    return output


def expected_scores(tokens):
    """The logprob that the fake model gives to whatever follows each token."""
    return [_score(digest) for digest in prefix_digests(tokens)]


def _logprobs(tokens, digests):
    ids = np.repeat(np.array(tokens, np.int32)[:, None], _WIDTH, axis=1)
    values = np.repeat(np.array([_score(digest) for digest in digests], np.float32)[:, None], _WIDTH, axis=1)
    return Logprobs(ids, values, np.ones(len(tokens), np.int32))


class FakeRunner:
    """Applies table updates and copies as a real runner does, then checks every row that attention reads."""

    def __init__(self, layout, num_slabs, max_model_len, poisonous=False, host_slabs=0):
        self.layout = layout
        self.num_slabs = num_slabs
        self.max_model_len = max_model_len
        self.poisonous = poisonous
        self.host_slabs = host_slabs  # the last rows, so that their negative numbers index them
        rows = num_slabs + host_slabs
        self.pool = np.full((rows, max(group.slab_tokens for group in layout.groups)), -1, np.int64)
        self.writer_group = np.full(rows, -1)
        self.copying = []  # the host copies that no step has waited for, which may run at any moment
        self.load_steps = 0  # for how many steps a load is said to be under way
        self._loading = 0
        self.tables = {}
        self.tokens = {}
        self.digests = {}
        self.last_sampled = {}
        self.steps = []
        self.outstanding = 0
        self.closed = False
        self._random = random.Random(0)

    @classmethod
    def from_setup(cls, setup):
        slabs = setup.layout.slabs_in(setup.kv_cache_memory_bytes)
        return cls(setup.layout, slabs, setup.max_model_len, host_slabs=setup.host_slabs)

    def close(self):
        self.closed = True

    def submit(self, step):
        self.steps.append(step)
        self.outstanding += 1
        assert self.outstanding <= 2
        result = replace(self._run(step), loading=self._loading > 0)
        self._loading -= 1

        def wait():
            self.outstanding -= 1
            return result

        return wait

    def _run(self, step):
        assert len(set(step.slots.tolist())) == len(step.slots) > 0
        assert step.counts.min() > 0 and (np.diff(step.counts) >= 0).all()
        assert step.counts.sum() == len(step.token_ids)
        self._prepare(step)
        if step.drafts:
            return self._check_drafts(step)
        chunks = list(zip(step.slots.tolist(), self._true_starts(step), step.counts.tolist(), strict=True))
        written = []
        for (slot, start, _), ids in zip(
            chunks, np.split(step.token_ids, np.cumsum(step.counts)), strict=False
        ):
            self._feed(slot, start, ids.tolist())
            written += self._write(slot, start, start + len(ids))
        assert len(set(written)) == len(written), "a slab has two writers"
        finite = [self._read(slot, start, start + count) for slot, start, count in chunks]

        sampled, digests = [], []
        for (slot, start, count), samples, ok in zip(chunks, step.samples, finite, strict=True):
            assert samples == (start + count == len(self.tokens[slot]))
            if samples:
                digests.append(self.digests[slot][-1])
                sampled.append(_next_token(digests[-1]) if ok else BAD_LOGITS)
                self.last_sampled[slot] = max(sampled[-1], 0)
        scorings = []
        for scoring in step.scorings:
            slot, start, count = chunks[scoring.chunk]
            end = start + len(scoring.targets)
            assert end <= start + count and scoring.targets.tolist() == self.tokens[slot][start + 1 : end + 1]
            scorings.append(_logprobs(scoring.targets, self.digests[slot][start:end]))
        return StepResult(np.array(sampled, np.int32)[:, None], _logprobs(sampled, digests), tuple(scorings))

    def _true_starts(self, step):
        firsts, starts = step.token_ids[step.counts.cumsum() - step.counts], step.starts.tolist()
        for chunk in np.flatnonzero(firsts == LAST_SAMPLED):
            bound, starts[chunk] = starts[chunk], len(self.tokens[step.slots[chunk]])
            assert bound <= starts[chunk]
        return starts

    def _check_drafts(self, step):
        """A random number of each request's drafts are right. The wrong ones' rows are written too."""
        assert step.token_ids.tolist() == [LAST_SAMPLED] * len(step.slots) and not step.arrivals
        width, written, rows, scored = 1 + step.drafts, [], [], []
        chunks = list(zip(step.slots.tolist(), self._true_starts(step), strict=True))
        for slot, start in chunks:
            self._read(slot, start - 1, start)  # as a drafter does
            right = self._random.randint(0, step.drafts)
            for draft in range(width):
                self._feed(slot, start + draft, [LAST_SAMPLED])
                self.last_sampled[slot] = (_next_token(self.digests[slot][-1]) + (draft >= right)) % POISON
            written += self._write(slot, start, start + width)
            scored += self.digests[slot][start:]
            rows.append(
                [*map(_next_token, scored[-width:][: 1 + right]), *[REJECTED] * (step.drafts - right)]
            )
        assert len(set(written)) == len(written), "a slab has two writers"
        for (slot, start), row in zip(chunks, rows, strict=True):
            assert self._read(slot, start, start + width)
            kept = width - row.count(REJECTED)
            del self.tokens[slot][start + kept :], self.digests[slot][start + kept :]
            self.last_sampled[slot] = row[kept - 1]
        token_ids = np.array(rows, np.int32)
        return StepResult(token_ids, _logprobs(token_ids.ravel(), scored))

    def _prepare(self, step):
        for arrival in step.arrivals:
            self.tokens[arrival.slot] = arrival.token_ids.tolist()
            self.digests[arrival.slot] = prefix_digests(self.tokens[arrival.slot])
            self.last_sampled[arrival.slot] = None
        if step.host_copies:
            self._start_host_copies(step.host_copies)
        sources, targets = step.slab_copies.T
        self._check_races(read=sources, written=targets)
        assert len(set(targets.tolist())) == len(targets)
        self.pool[targets] = self.pool[sources]
        self.writer_group[targets] = self.writer_group[sources]
        assert len({tuple(row) for row in step.table_updates[:, :3].tolist()}) == len(step.table_updates)
        for group, slot, column, slab in step.table_updates.tolist():
            assert NULL_SLAB < slab < self.num_slabs
            self._table(group, slot)[column] = slab

    def _start_host_copies(self, copies):
        for source, target in copies.rows.tolist():
            assert -self.host_slabs <= min(source, target) < NULL_SLAB < max(source, target) < self.num_slabs
            self.pool[target], self.writer_group[target] = self.pool[source], self.writer_group[source]
            self.copying.append((source, target))
            if source < 0:
                self._loading = self.load_steps
        assert 0 <= copies.unawaited <= len(self.copying)
        del self.copying[: len(self.copying) - copies.unawaited]

    def _check_races(self, read=(), written=()):
        if self.copying:
            sources, targets = map(set, zip(*self.copying, strict=True))
            assert targets.isdisjoint(read), "read a slab that is still being loaded"
            assert (sources | targets).isdisjoint(written), "wrote a slab that is still being copied"

    def _feed(self, slot, start, ids):
        tokens, digests = self.tokens[slot], self.digests[slot]
        if start == len(tokens):
            assert ids in ([LAST_SAMPLED], [self.last_sampled[slot]])
            tokens.append(self.last_sampled[slot])
            digests.append(_fold(digests[-1], tokens[-1]))
        else:
            assert ids == tokens[start : start + len(ids)]
        assert len(tokens) < self.max_model_len

    def _table(self, group, slot):
        columns = self.layout.groups[group].slabs_for(self.max_model_len)
        return self.tables.setdefault((group, slot), np.zeros(columns, int))

    def _held(self, group, start, end):
        """The positions in [start, end) for which a group has columns."""
        group = self.layout.groups[group]
        return np.arange(
            max(start, group.first_column(0) * group.slab_tokens),
            min(end, group.slabs_for(end) * group.slab_tokens),
        )

    def _cells(self, group, slot, positions):
        columns, rows = np.divmod(positions, self.layout.groups[group].slab_tokens)
        return self._table(group, slot)[columns], rows

    def _first_nan(self, slot):
        tokens = self.tokens[slot]
        return tokens.index(POISON) if self.poisonous and POISON in tokens else self.max_model_len

    def _write(self, slot, start, end):
        written = []
        rows = np.where(np.arange(start, end) < self._first_nan(slot), self.digests[slot][start:end], _NAN)
        for group in range(len(self.layout.groups)):
            positions = self._held(group, start, end)
            cells = self._cells(group, slot, positions)
            assert NULL_SLAB not in cells[0]
            self._check_races(written=cells[0].tolist())
            self.pool[cells] = rows[positions - start]
            self.writer_group[cells[0]] = group
            written += set(cells[0].tolist())
        return written

    def _read(self, slot, start, end):
        """Whether all that a chunk attends to is finite. Every other row must be the right one."""
        finite = True
        for index, group in enumerate(self.layout.groups):
            first = 0 if group.window is None else max(start - group.window + 1, 0)
            positions = self._held(index, first, end)
            cells = self._cells(index, slot, positions)
            expected = self.digests[slot][positions[0] : positions[-1] + 1] if len(positions) else []
            self._check_races(read=cells[0].tolist())
            rows = self.pool[cells]
            assert (self.writer_group[cells[0]] == index).all(), "read another group's slab"
            assert ((rows == expected) | (rows == _NAN)).all(), "read a wrong row"
            finite &= _NAN not in rows
        return finite


class NullRunner:
    """Samples token 0 at once, for tests at sizes where only the bookkeeping matters."""

    def submit(self, step):
        return lambda: StepResult(np.zeros((step.samples.sum(), 1), np.int32))


class RandomDraftCounts:
    """A policy that changes its mind in every step."""

    def __init__(self, counts):
        self._counts, self._random = counts, random.Random(0)

    def choose(self, requests, most):
        return self._random.choice([0, *(count for count in self._counts * 2 if count <= most)])

    def observe(self, drafts, accepted, seconds):
        pass
