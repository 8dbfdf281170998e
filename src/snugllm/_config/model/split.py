"""How tensor parallelism divides a model among ranks.

A rank holds some of the attention heads, some of each MLP's and each expert's inner width, and some of the
vocabulary. So the matrices that lead into those are cut by rows, and those that lead out by columns, which
leaves each rank with one term of a sum. Every rank holds all the rest.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from snugllm._config.model.size import declared_scheme
from snugllm._config.model.spec import LayerSpec, ModelSpec
from snugllm._config.model.tensors import Shapes, needed_tensors
from snugllm._errors import ConfigError

_PLAIN_GRAIN = 8  # keeps rows of 16-bit weights on 16-byte borders
_PACKED_GRAIN = 32  # the fast kernel for quantized weights reads this many columns at a time
_VOCABULARY_GRAIN = 16
_TABLES = ("model.embed_tokens.weight", "model.embed_tokens_per_layer.weight", "lm_head.weight")
_PROJECTION = re.compile(r"model\.layers\.(\d+)\.(self_attn|mlp|experts)\.(\w+)_proj\.(weight|bias)")


class Cut(NamedTuple):
    """The rows or columns that a rank keeps of a matrix. A bias is cut like its matrix's rows."""

    side: Literal["rows", "columns"]
    runs: tuple[range, ...]  # several where the matrix stacks several projections

    def shape_of(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        kept = sum(map(len, self.runs))
        if self.side == "columns":
            return whole if len(whole) == 1 else (*whole[:-1], kept)
        return (kept,) if len(whole) == 1 else (*whole[:-2], kept, whole[-1])


@dataclass(frozen=True)
class Share:
    """One rank's part of a model."""

    whole: ModelSpec
    ranks: int = 1
    rank: int = 0

    @cached_property
    def spec(self) -> ModelSpec:
        """The rank's own heads and widths. Its vocabulary stays whole, as the sampler sees it."""
        layers = tuple(
            replace(
                layer,
                q_heads=len(self.heads(layer.q_heads)),
                kv_heads=len(self.heads(layer.kv_heads)),
                mlp_width=len(self._inner(layer.mlp_width)),
            )
            for layer in self.whole.layers
        )
        experts = self.whole.experts
        experts = experts and replace(experts, width=len(self._inner(experts.width)))
        return replace(self.whole, layers=layers, experts=experts)

    @cached_property
    def cuts(self) -> dict[str, Cut]:
        """By the name of each tensor that is not kept whole."""
        shapes = needed_tensors(self.whole) if self.ranks > 1 else {}
        return {name: cut for name, shape in shapes.items() if (cut := self._cut(name, shape))}

    @property
    def shapes(self) -> Shapes:
        return {
            name: self.cuts[name].shape_of(shape) if name in self.cuts else shape
            for name, shape in needed_tensors(self.whole).items()
        }

    def _cut(self, name: str, shape: tuple[int, ...]) -> Cut | None:
        if name in _TABLES and not self.whole.drafter:  # whose guesses then need no exchange of logits
            return Cut("rows", (vocabulary_part(shape[0], self.ranks, self.rank),))
        if not (found := _PROJECTION.fullmatch(name)):
            return None
        layer, block, projection = self.whole.layers[int(found[1])], found[2], found[3]
        if block == "self_attn":
            q, kv = self._dims(layer, layer.q_heads), self._dims(layer, layer.kv_heads)
            stacked = {"q": [q], "o": [q], "k": [kv], "v": [kv], "qkv": [q, kv, kv]}[projection]
        else:
            width = self.whole.experts.width if self.whole.experts and block == "experts" else layer.mlp_width
            stacked = [(self._inner(width), width)] * (2 if projection == "gate_up" else 1)
        runs, start = [], 0
        for kept, size in stacked:
            runs.append(range(start + kept.start, start + kept.stop))
            start += size
        return Cut("columns" if projection in ("o", "down") else "rows", tuple(runs))

    def heads(self, count: int) -> range:
        """Where there are fewer heads than ranks, neighbouring ranks hold the same one."""
        first = self.rank * count // self.ranks
        return range(first, first + max(count // self.ranks, 1))

    def _dims(self, layer: LayerSpec, heads: int) -> tuple[range, int]:
        own = self.heads(heads)
        return range(own.start * layer.head_dim, own.stop * layer.head_dim), heads * layer.head_dim

    def _inner(self, width: int) -> range:
        """Borders lie between quantization groups, so ranks may get unequal parts."""
        grain = _PLAIN_GRAIN
        if quantization := self.whole.quantization:
            grain = math.lcm(_PACKED_GRAIN, *(scheme.block[1] or 1 for scheme in quantization.schemes))

        def border(rank: int) -> int:
            nearest = int(width * rank / self.ranks / grain + 0.5) * grain
            return width if rank == self.ranks else min(nearest, width)

        return range(border(self.rank), border(self.rank + 1))


def vocabulary_part(size: int, ranks: int, rank: int) -> range:
    """Only the last part may be shorter than the first."""
    each = -(-size // (ranks * _VOCABULARY_GRAIN)) * _VOCABULARY_GRAIN
    return range(rank * each, min((rank + 1) * each, size))


def split_model(spec: ModelSpec, ranks: int) -> list[Share]:
    """Every rank's share, or a ConfigError that lists the numbers of ranks that would do."""
    if obstacle := _obstacle(spec, ranks):
        sizes = [str(size) for size in range(1, spec.layers[0].q_heads + 1) if not _obstacle(spec, size)]
        raise ConfigError(
            f"tensor_parallel_size {ranks} does not divide this model: {obstacle}. "
            f"The sizes that do: {', '.join(sizes)}."
        )
    return [Share(spec, ranks, rank) for rank in range(ranks)]


def _obstacle(spec: ModelSpec, ranks: int) -> str | None:
    for layer in spec.layers:
        if layer.q_heads % ranks:
            return f"it has {layer.q_heads} attention heads"
        if layer.kv_heads % ranks and ranks % layer.kv_heads:
            return f"it has {layer.kv_heads} KV heads"
    shapes = needed_tensors(spec)
    for rank in range(ranks):
        for name, cut in Share(spec, ranks, rank).cuts.items():
            module, run = name.removesuffix(".weight"), cut.runs[0]
            if not run:
                return f"{module} is too small to give each rank a part"
            if cut.side == "columns" and (scheme := declared_scheme(spec, module, shapes[name])):
                if scheme.reordered:
                    return "its weights are quantized in activation order, so each group spans all ranks"
                if run.start % (scheme.block[1] or 1):
                    return f"a rank's part of {module} is not whole groups of {scheme.block[1]}"
    return None
