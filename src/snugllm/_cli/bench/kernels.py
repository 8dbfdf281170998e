"""Times attention on a GPU, with all that the engine does for it: from raw queries to merged heads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from snugllm._config.cache_formats import cache_format
from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._kv_cache.layout import plan_layout
from snugllm._ops.batch import Chunk, InputBatch
from snugllm._ops.gpu.info import GpuInfo
from snugllm._ops.gpu.launch import precompiling
from snugllm._ops.gpu.ops import TritonOps
from snugllm._ops.layer_cache import AttentionLayer, LayerCache

_FILL_ROWS = 32768
_COPY_BYTES = 2**30
_MOST_DECODE_ROWS = 9


@dataclass(frozen=True)
class Case:
    """One layer's attention. Heads of 512 are Gemma's global ones, where one projection is both K and V."""

    name: str
    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    requests: int
    context: int
    new_tokens: int = 1  # a few are a token and its drafts; more are a chunk

    @property
    def prefills(self) -> bool:
        return self.new_tokens > _MOST_DECODE_ROWS

    @property
    def layer(self) -> LayerSpec:
        k_eq_v = self.head_dim == 512
        pairs = self.head_dim // (8 if k_eq_v else 2)
        rope = RopeSpec(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)), self.head_dim // 2)
        return LayerSpec(
            self.q_heads, self.kv_heads, self.head_dim, rope, self.head_dim**-0.5, 0, self.window, k_eq_v
        )

    @property
    def visible_pairs(self) -> int:
        """Of a query token and a token that it attends to."""
        lengths = np.arange(self.context - self.new_tokens, self.context) + 1
        return self.requests * int(lengths.clip(max=self.window or self.context).sum())


CASES = (
    Case("31B sliding, 64 x 4k", 32, 16, 256, 1024, 64, 4096),
    Case("31B global, 32 x 16k", 32, 4, 512, None, 32, 16384),
    Case("31B global, 1 x 128k", 32, 4, 512, None, 1, 131072),
    Case("26B sliding, 32 x 4k", 16, 8, 256, 1024, 32, 4096),
    Case("26B global, 16 x 32k", 16, 2, 512, None, 16, 32768),
    Case("Phi-3, 32 x 1k", 32, 32, 96, None, 32, 1024),
    Case("31B sliding, 1 x 32k", 32, 16, 256, 1024, 1, 32768),
    Case("31B sliding, 1 x 32k, 5 rows", 32, 16, 256, 1024, 1, 32768, 5),
    Case("31B global, 1 x 32k", 32, 4, 512, None, 1, 32768),
    Case("31B global, 1 x 32k, 5 rows", 32, 4, 512, None, 1, 32768, 5),
    Case("31B sliding, prefill 8k", 32, 16, 256, 1024, 1, 8192, 8192),
    Case("31B global, prefill 4k of 16k", 32, 4, 512, None, 1, 16384, 4096),
)


class AttentionCall:
    """A case over a cache of random tokens in shuffled slabs."""

    def __init__(self, case: Case, kv_cache_dtype: str, compact: bool = True) -> None:
        model = ModelSpec("gemma4", (case.layer,), 0, 0, case.context, 1e-6, "gelu_tanh", True, "bfloat16")
        layout = plan_layout(model, cache_format(kv_cache_dtype, "bfloat16"), compact)
        columns = [group.slabs_for(case.context) for group in layout.groups]
        slabs = case.requests * sum(columns)
        pool = torch.empty((1 + slabs, layout.slab_bytes), dtype=torch.uint8, device="cuda")
        shuffled = 1 + torch.randperm(slabs, dtype=torch.int32, device="cuda").view(case.requests, -1)
        tables = [table.contiguous() for table in shuffled.split_with_sizes(columns, dim=1)]
        norm = torch.ones(case.head_dim, dtype=torch.bfloat16, device="cuda")
        self.case, self.ops = case, TritonOps(GpuInfo.of(pool.device))
        self.layer = AttentionLayer(
            case.layer, LayerCache.of(pool, layout, 0, tables), 1e-6, norm, norm, True
        )
        self._frequencies = torch.tensor(case.layer.rope.frequencies, device="cuda")
        self._fill()
        self._batch = self._rows(
            np.arange(case.requests * case.context).reshape(case.requests, -1)[:, -case.new_tokens :]
        )
        if case.prefills:
            start = case.context - case.new_tokens
            chunks = (
                Chunk(slot, slot * case.new_tokens, start, case.new_tokens) for slot in range(case.requests)
            )
            self._batch = replace(self._batch, chunks=tuple(chunks))
        else:
            self._batch = replace(self._batch, query_len=case.new_tokens)
        self._rope = self.ops.rope_table(self._batch.positions, self._frequencies, 1.0)
        self._queries = self._random(len(self._rope), case.q_heads)

    def __call__(self) -> torch.Tensor:
        # A new batch plans its KV splits anew. Prefill plans on the host, while the GPU does earlier work.
        batch = self._batch if self._batch.chunks else replace(self._batch)
        return self.ops.attend(self.layer, batch, self._rope, self._queries, None)

    def _rows(self, tokens: np.ndarray) -> InputBatch:
        columns = np.divmod(tokens.ravel().astype(np.int32), self.case.context)
        slots, positions = (torch.from_numpy(column).cuda() for column in columns)
        return InputBatch(torch.zeros_like(slots), slots, positions)

    def _random(self, rows: int, heads: int) -> torch.Tensor:
        return torch.randn(rows, heads * self.case.head_dim, dtype=torch.bfloat16, device="cuda")

    def _fill(self) -> None:
        total = self.case.requests * self.case.context
        for first in range(0, total, _FILL_ROWS):
            batch = self._rows(np.arange(first, min(first + _FILL_ROWS, total)))
            k, v = (self._random(len(batch.slots), self.case.kv_heads) for _ in range(2))
            rope = self.ops.rope_table(batch.positions, self._frequencies, 1.0)
            self.ops.store(self.layer, batch, rope, k, k if self.case.layer.k_eq_v else v)


def graph_seconds(call: Callable[[], object]) -> float:
    """The median time of a CUDA graph of `call`, with the L2 cache flushed before each replay."""
    from triton.testing import do_bench

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return float(do_bench(graph.replay, warmup=10, rep=50, return_mode="median")) / 1e3


def copy_bandwidth() -> float:
    """Bytes read and written per second."""
    source = torch.randint(256, (_COPY_BYTES,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return (
        2
        * _COPY_BYTES
        / graph_seconds(lambda: torch.neg(source.view(torch.int32), out=target.view(torch.int32)))
    )


def measure(formats: Sequence[str], compact: bool, bandwidth: float) -> Iterator[dict[str, str | float]]:
    """A record for each case and format. Bytes are those that the cache really holds."""
    with precompiling():
        for case in CASES:
            for name in formats:
                AttentionCall(case, name, compact)()
    for case in CASES:
        for name in formats:
            call = AttentionCall(case, name, compact)
            seconds = graph_seconds(call)
            record: dict[str, str | float] = {
                "case": case.name,
                "format": name,
                "microseconds": seconds * 1e6,
            }
            if not case.prefills:
                rate = case.visible_pairs / case.new_tokens * call.layer.cache.group.bytes_per_token / seconds
                yield record | {"terabytes_per_s": rate / 1e12, "share_of_copy": rate / bandwidth}
            else:
                yield record | {
                    "teraflops": 4 * case.visible_pairs * case.q_heads * case.head_dim / seconds / 1e12
                }
