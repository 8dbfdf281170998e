"""Gemma 4's text model, whose equations head `_models/gemma4.py`.

Each kind of layer is one program that takes its weights as inputs. So a model of any depth compiles at most
a few, and no weight is stacked or copied. Activations are float32, and are rounded for each product.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from snugllm._config.model.spec import LayerSpec, ModelSpec, RopeSpec
from snugllm._jax.attention import LayerRows, Tiles, attend
from snugllm._jax.programs import OWN, RANKS, SAME, product, program, sum_of_ranks
from snugllm._jax.weights import Tensors, load_tensors, on_each_rank, unpacked
from snugllm._kv_cache.layout import GroupLayout
from snugllm._runner.protocol import RunnerSetup
from snugllm._step import LAST_SAMPLED

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}
_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 512  # tokens of context


class Pass(NamedTuple):
    """What every layer reads."""

    tiles: Tiles
    per_layer: Array | None  # [tiles, width, layers, dim]


@dataclass(frozen=True)
class Kind:
    """All that is fixed in a layer's program."""

    model: ModelSpec
    layer: LayerSpec
    group: GroupLayout
    group_index: int
    block: int
    dtype: str


class Model:
    def __init__(self, setup: RunnerSetup, mesh: Mesh) -> None:
        spec, tensors = setup.spec, load_tensors(setup, mesh)
        block = _CPU_BLOCK if setup.device == "cpu" else _ACCELERATOR_BLOCK
        self.layers = []
        for index, layer in enumerate(spec.layers):
            writer = index if layer.kv_source is None else layer.kv_source
            group, place = setup.layout.locate(writer)
            weights = _under(tensors, f"model.layers.{index}.")
            weights["self_attn.k_norm"] = tensors[f"model.layers.{writer}.self_attn.k_norm"]
            weights["places"] = on_each_rank(mesh, [np.array([index, place], np.int32)] * mesh.size)
            alike = replace(layer, kv_source=None if layer.kv_source is None else 0)
            kind = Kind(spec, alike, setup.layout.groups[group], group, block, setup.dtype)
            self.layers.append((_layer.on(mesh, kind=kind), weights))
        self.writing_layers = self.layers[: spec.last_writer + 1]
        embeddings = {name: t for name, t in _under(tensors, "model.").items() if "layers." not in name}
        head = tensors["model.embed_tokens" if spec.tied_head else "lm_head"]
        self.embed = partial(_embed.on(mesh, spec=spec, dtype=setup.dtype), embeddings)
        self.logits = partial(_logits.on(mesh, spec=spec, dtype=setup.dtype), tensors["model.norm"], head)


@program(OWN, SAME, SAME)
def _embed(
    weights: Tensors, last_sampled: Array, inputs: Array, *, spec: ModelSpec, dtype: str
) -> tuple[Array, Pass]:
    """Each row of `inputs` is a tile: its slot, start and end, and then its tokens."""
    tiles, token_ids = Tiles(inputs[:, :1], inputs[:, 1:2], inputs[:, 2:3]), inputs[:, 3:]
    token_ids = jnp.where(token_ids == LAST_SAMPLED, last_sampled[tiles.slots], token_ids)

    def look_up(name: str, width: int) -> Array:
        """A rank holds one run of the rows. The model was trained with the scale rounded."""
        held = len(jax.tree.leaves(weights[name])[0])
        rows = token_ids - lax.axis_index(RANKS) * held
        found = unpacked(jax.tree.map(lambda part: part[rows.clip(0, held - 1)], weights[name]), dtype)
        found = jnp.where(((rows >= 0) & (rows < held))[..., None], found.astype(jnp.float32), 0)
        return sum_of_ranks(found) * float(np.array(width**0.5, jnp.dtype(dtype)))

    stream = look_up("embed_tokens", spec.hidden_size)
    if not spec.per_layer_dim:
        return stream, Pass(tiles, None)
    shape = *token_ids.shape, -1, spec.per_layer_dim
    projected = _linear(weights, dtype, "per_layer_model_projection", stream) * spec.hidden_size**-0.5
    per_layer = _norm(projected.reshape(shape), spec.norm_eps) * weights["per_layer_projection_norm"]
    per_layer += look_up("embed_tokens_per_layer", spec.per_layer_dim).reshape(shape)
    return stream, Pass(tiles, per_layer * 2**-0.5)


@program(OWN, OWN, SAME, SAME, SAME, outputs=(OWN, SAME), in_place=True)
def _layer(
    pool: Array, weights: Tensors, tables: Array, step: Pass, stream: Array, *, kind: Kind
) -> tuple[Array, Array]:
    spec, (index, place) = kind.model, weights["places"]
    linear, activation = partial(_linear, weights, kind.dtype), _ACTIVATIONS[spec.activation]

    def norm(name: str, x: Array) -> Array:
        return jnp.multiply(_norm(x, spec.norm_eps), weights[name])

    rows = LayerRows(kind.group, place, tables[kind.group_index], step.tiles)
    pool, attended = _attention(
        pool, _under(weights, "self_attn."), rows, norm("input_layernorm", stream), kind
    )
    stream += norm("post_attention_layernorm", attended)

    x = norm("pre_feedforward_layernorm", stream)
    branch = linear("mlp.down_proj", activation(linear("mlp.gate_proj", x)) * linear("mlp.up_proj", x))
    branch = sum_of_ranks(branch)
    if spec.experts:
        scores = linear("router.proj", norm("router.scale", stream) * spec.hidden_size**-0.5)
        routed = _experts(weights, norm("pre_feedforward_layernorm_2", stream), scores, kind)
        branch = norm("post_feedforward_layernorm_1", branch) + norm("post_feedforward_layernorm_2", routed)
    stream += norm("post_feedforward_layernorm", branch)

    if step.per_layer is not None:
        gated = activation(linear("per_layer_input_gate", stream)) * step.per_layer[:, :, index]
        stream += norm("post_per_layer_input_norm", linear("per_layer_projection", gated))
    return pool, stream * weights["layer_scalar"]


@program(OWN, OWN, SAME)
def _logits(norm: Array, head: Array, stream: Array, *, spec: ModelSpec, dtype: str) -> Array:
    """[tiles, vocabulary] for a pass of width 1, capped. A row that was not finite holds NaN."""
    logits = product("ni,oi->no", _norm(stream[:, 0], spec.norm_eps) * norm, unpacked(head, dtype))
    if lax.axis_size(RANKS) > 1:
        logits = lax.all_gather(logits, RANKS, axis=1, tiled=True)
    capped = logits if spec.logit_cap is None else jnp.tanh(logits / spec.logit_cap) * spec.logit_cap
    return jnp.where(jnp.isfinite(logits), capped, jnp.nan)


def _attention(pool: Array, weights: Tensors, rows: LayerRows, x: Array, kind: Kind) -> tuple[Array, Array]:
    layer, rope, (count, width) = kind.layer, kind.layer.rope, x.shape[:2]
    angles = rows.tiles.positions(width)[:, None, :, None, None] * np.array(rope.frequencies, np.float32)
    turned = np.r_[: rope.pairs, rope.pair_distance : rope.pair_distance + rope.pairs]

    def heads(name: str) -> Array:
        """Normalised, as [tiles, kv heads, width, heads in a group, head dim]."""
        raw = _linear(weights, kind.dtype, name, x).reshape(count, width, layer.kv_heads, -1, layer.head_dim)
        return _norm(raw.swapaxes(1, 2), kind.model.norm_eps)

    def stored_dims(keys: Array) -> Array:
        return keys[..., turned] if kind.group.compact else keys

    if layer.kv_source is None:
        keys = heads("k_proj")
        values = keys if layer.k_eq_v else heads("v_proj")
        keys = stored_dims(_turn(keys * weights["k_norm"], angles, rope))
        pool = rows.write(pool, keys[:, :, :, 0], values[:, :, :, 0])
    queries = _turn(heads("q_proj") * weights["q_norm"], angles, rope) * layer.score_scale
    still = ~np.isin(np.arange(layer.head_dim), turned)
    value_queries = queries * weights["k_norm"] * still if kind.group.compact else None
    mix = attend(pool, rows, stored_dims(queries), value_queries, kind.block, kind.dtype)
    output = _linear(weights, kind.dtype, "o_proj", mix.swapaxes(1, 2).reshape(count, width, -1))
    return pool, sum_of_ranks(output)


def _experts(weights: Tensors, x: Array, scores: Array, kind: Kind) -> Array:
    """Every expert sees every row, and counts only for those that chose it. So no shape follows the data."""
    assert kind.model.experts
    best, chosen = lax.top_k(scores, kind.model.experts.per_token)
    shares = jax.nn.softmax(best) * weights["router.per_expert_scale"][chosen]

    def add_expert(total: Array, expert: tuple[Array, Tensors]) -> tuple[Array, None]:
        linear = partial(_linear, expert[1], kind.dtype)
        gate, up = jnp.split(linear("gate_up_proj", x), 2, axis=-1)
        share = jnp.where(chosen == expert[0], shares, 0).sum(-1, keepdims=True)
        return total + share * linear("down_proj", _ACTIVATIONS[kind.model.activation](gate) * up), None

    experts = jnp.arange(kind.model.experts.count), _under(weights, "experts.")
    return sum_of_ranks(lax.scan(add_expert, jnp.zeros_like(x), experts)[0])


def _turn(x: Array, angles: Array, rope: RopeSpec) -> Array:
    pairs, distance = rope.pairs, rope.pair_distance
    first, between, second, rest = jnp.split(x, [pairs, distance, distance + pairs], axis=-1)
    cos, sin = jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude
    return jnp.concatenate([first * cos - second * sin, between, second * cos + first * sin, rest], axis=-1)


def _linear(weights: Tensors, dtype: str, name: str, x: Array) -> Array:
    return product("...i,oi->...o", x, unpacked(weights[name], dtype))


def _norm(x: Array, eps: float) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
