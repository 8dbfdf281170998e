"""Where every byte of a GPU goes, from the config alone. The engine and `snugllm plan` both go by this.

Weights are exact. The rest are upper bounds, which `benchmarks/small_cards.py` sets beside measurements.
"""

from collections import Counter

from snugllm._config.cache_formats import FORMATS
from snugllm._config.media import MAX_TOKENS, MediaSpec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.spec import LayerSpec
from snugllm._config.model.split import Share
from snugllm._config.offload import Kind, Offload, classify
from snugllm._runner.budget import MARGIN_BYTES, Budget
from snugllm._runner.protocol import RunnerSetup

_MIB = 2**20
# These were measured on an H200.
CONTEXT_BYTES = 256 * _MIB
_KERNEL_BYTES = 264 * _MIB  # the libraries' and ours, and the graphs that launch them
TRIMMED_STACK_BYTES, _STACK_BYTES = 32 * _MIB, 288 * _MIB  # for all the threads that can be resident
_NCCL_BYTES = 512 * _MIB
_WORKSPACE_BYTES = 64 * _MIB  # cuBLAS's, for the eager stream and the graphs'
_SAMPLING_BYTES = 160 * _MIB  # the temporaries of one slice of logits


class Accountant:
    """For one model on its fullest rank, and any setup of it."""

    def __init__(self, setup: RunnerSetup) -> None:
        whole, ranks = setup.whole_spec or setup.spec, setup.placement.ranks
        self._spec = setup.spec
        self._value_bytes = FORMATS[setup.dtype].bits // 8

        def sizes_of(share: Share) -> Counter[tuple[Kind, int]]:
            sizes: Counter[tuple[Kind, int]] = Counter()
            for name, shape in share.shapes.items():
                module = name.removesuffix(".weight")
                sizes[classify(share.whole, module)] += weight_bytes(
                    share.whole, self._value_bytes, {name: shape}
                )
            return sizes

        self._sizes = max((sizes_of(Share(whole, ranks, rank)) for rank in range(ranks)), key=Counter.total)
        drafter = setup.speculation.drafter if setup.speculation else None
        self._drafter_bytes = sizes_of(Share(drafter, ranks)).total() if drafter else 0
        self._adapter_bytes = (
            setup.lora.bytes_for(Share(whole, ranks).shapes, self._value_bytes) if setup.lora else 0
        )
        self.table_bytes = self._sizes["table", 0]
        self.tower_bytes = tower_parameters(setup.media, whole.hidden_size) * self._value_bytes

    def host_bytes(self, offload: Offload) -> int:
        layers = self._layers("experts", offload.expert_layers) + self._layers("dense", offload.dense_layers)
        return offload.tables * self.table_bytes + offload.towers * self.tower_bytes + sum(layers)

    def freed_bytes(self, offload: Offload) -> int:
        """What leaves the GPU, less what comes in its place."""
        return self.host_bytes(offload) - self._expert_cache_bytes(offload) - 2 * self._fetched_bytes(offload)

    def budget(self, setup: RunnerSetup, usable: int) -> Budget:
        offload, in_host = setup.offload, self.host_bytes(setup.offload)
        towers = 0 if offload.towers else self.tower_bytes
        weights = self._sizes.total() + self.tower_bytes - towers - in_host
        stacks = TRIMMED_STACK_BYTES if setup.trims_stacks else _STACK_BYTES
        peaks = self._pass_bytes(setup), self._sampling_bytes(setup), _tower_pass_bytes(setup.media)
        return Budget(
            usable=usable,
            weights=weights + self._expert_cache_bytes(offload),
            towers=towers,
            drafter=self._drafter_bytes,
            cuda=CONTEXT_BYTES + _KERNEL_BYTES + stacks + _NCCL_BYTES * (setup.placement.ranks > 1),
            buffers=self._buffer_bytes(setup) + self._fetched_bytes(offload),
            activations=max(peaks) + self._fetched_bytes(offload) + MARGIN_BYTES,
            in_host=in_host,
            adapters=self._adapter_bytes,
        )

    def _layers(self, kind: Kind, count: int) -> list[int]:
        return [self._sizes[kind, layer] for layer in range(count)]

    def _expert_cache_bytes(self, offload: Offload) -> int:
        """The slots, and the staging buffer."""
        if not (self._spec.experts and (layers := self._layers("experts", offload.expert_layers))):
            return 0
        return sum(layers) * offload.expert_slots // self._spec.experts.count + max(layers)

    def _fetched_bytes(self, offload: Offload) -> int:
        """The copies of a dense layer's matrices, for which eager steps and graphs each need room."""
        return max(self._layers("dense", offload.dense_layers), default=0)

    def _buffer_bytes(self, setup: RunnerSetup) -> int:
        spec, seqs = self._spec, setup.max_num_seqs
        tables = 4 * (seqs + 1) * sum(group.slabs_for(setup.max_model_len) for group in setup.layout.groups)
        total = _WORKSPACE_BYTES + tables + 2 * seqs * spec.vocab_size  # the last are the penalties' tallies
        total += setup.most_sampled_rows * spec.vocab_size // 8  # the masks
        if not setup.enforce_eager:
            total += 36 * _MIB + setup.graphed_rows * spec.vocab_size * self._value_bytes
        if setup.media.modalities:  # recent features
            tokens = setup.max_num_batched_tokens + 2 * max(MAX_TOKENS.values())
            total += tokens * spec.hidden_size * self._value_bytes
        if setup.speculation and not setup.speculation.drafter:
            total += 4 * (seqs + 1) * setup.speculation.history_tokens(setup.max_model_len)
        return total

    def _pass_bytes(self, setup: RunnerSetup) -> int:
        """The widest point of a layer: in attention, or in the MLP."""
        spec, tokens = self._spec, setup.max_num_batched_tokens
        row_bytes = tokens * self._value_bytes

        def attention(layer: LayerSpec) -> int:
            scratch = max(setup.scratch_bytes, gathered_bytes(setup))
            context = min(setup.max_model_len, (layer.window or setup.max_model_len) + tokens)
            if 4 * context * layer.head_dim > scratch:  # between its pieces, one KV head's sums are carried
                scratch += 4 * tokens * layer.q_heads // layer.kv_heads * (layer.head_dim + 16)
            return row_bytes * (3 * layer.q_heads + 2 * layer.kv_heads) * layer.head_dim + scratch

        def mlp(layer: LayerSpec) -> int:
            width = 3 * layer.mlp_width
            if experts := spec.experts:
                routed = experts.per_token * spec.hidden_size
                width = 2 * spec.hidden_size + routed + max(width, experts.per_token * experts.width)
            unpacked = min(setup.scratch_bytes, 4 * layer.mlp_width * spec.hidden_size)
            return row_bytes * width + (unpacked if spec.quantization else 0)

        per_layer = row_bytes * len(spec.layers) * spec.per_layer_dim
        stream = row_bytes * 3 * spec.hidden_size * (spec.altup.streams if spec.altup else 1)
        kinds = {(each.head_dim, each.mlp_width): each for each in spec.layers}.values()
        if setup.lora:  # a product lasts while it is added to, beside three modules' thin ones
            widest = max(2 * layer.kv_heads * layer.head_dim for layer in kinds)
            stream += row_bytes * (max(widest, spec.hidden_size) + 3 * setup.lora.places * setup.lora.rank)
        return stream + per_layer + max(per_layer, *map(attention, kinds), *map(mlp, kinds))

    def _sampling_bytes(self, setup: RunnerSetup) -> int:
        spec = self._spec
        hidden_and_logits = (
            setup.max_num_batched_tokens * spec.hidden_size + setup.most_sampled_rows * spec.vocab_size
        )
        return hidden_and_logits * self._value_bytes + _SAMPLING_BYTES


def gathered_bytes(setup: RunnerSetup) -> int:
    """The reference attention holds about three float32 copies of a context."""
    if setup.backend != "TORCH_SDPA":
        return 0
    return setup.max_model_len * max(2 * layer.kv_heads * layer.head_dim for layer in setup.spec.layers) * 12


def tower_parameters(media: MediaSpec, text_width: int) -> int:
    """Those of the matrices, which is all but a thousandth. The defaults are transformers'."""
    total = 0
    for kind, modality in media.modalities.items():
        size = modality.config.get
        if kind == "image" and media.unified:
            inputs = 3 * media.patch_geometry()[0] ** 2 + 2 * size("mm_posemb_size", 1120)
            total += size("mm_embed_dim", 3840) * (inputs + text_width)
        elif kind == "image":
            width, inputs = size("hidden_size", 768), 3 * media.patch_geometry()[0] ** 2
            layers = size("num_hidden_layers", 16) * (4 * width + 3 * size("intermediate_size", 3072))
            total += width * (inputs + 2 * size("position_embedding_size", 10240) + layers + text_width)
        elif media.unified:
            total += size("audio_embed_dim", 640) * text_width
        else:
            width, output = size("hidden_size", 1024), size("output_proj_dims", 1536)
            total += (24 * size("num_hidden_layers", 12) + 1) * width**2 + output * (width + text_width)
    return int(total)


def _tower_pass_bytes(media: MediaSpec) -> int:
    """Of the largest image. A tower is done before its step's pass begins, so their peaks do not add."""
    if "image" not in media.modalities:
        return 0
    size, (patch, pooling) = media.modalities["image"].config.get, media.patch_geometry()
    tokens, pixels = MAX_TOKENS["image"], 3 * patch**2
    if media.unified:
        return int(tokens * pooling**2 * (20 * size("mm_embed_dim", 3840) + 8 * pixels))
    width = size("hidden_size", 768)
    in_a_layer, in_the_pooler = 20 * width, 6 * width + 12 * tokens
    return int(tokens * pooling**2 * (max(in_a_layer, in_the_pooler) + 3 * pixels))
