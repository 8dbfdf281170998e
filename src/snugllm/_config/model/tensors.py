"""The tensors that a model's checkpoint holds, under the names of a text-only one."""

from snugllm._config.model.spec import GEMMAS, LayerSpec, ModelSpec

Shapes = dict[str, tuple[int, ...]]

TOKEN_ORDERING = "masked_embedding.token_ordering"  # a drafter's, and the only tensor of integers


def needed_tensors(spec: ModelSpec) -> Shapes:
    """Everything that the model reads. Every matrix is called `weight`, even a stack of experts."""
    hidden = spec.hidden_size
    shapes: Shapes = {"model.embed_tokens.weight": (spec.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not spec.tied_head:
        shapes["lm_head.weight"] = (spec.vocab_size, hidden)
    if spec.per_layer_dim:
        width = len(spec.layers) * spec.per_layer_dim
        shapes["model.embed_tokens_per_layer.weight"] = (spec.per_layer_vocab_size, width)
        shapes["model.per_layer_model_projection.weight"] = (width, hidden)
        shapes["model.per_layer_projection_norm.weight"] = (spec.per_layer_dim,)
    for index in range(spec.altup.streams - 1 if spec.altup else 0):
        shapes |= _linear(f"model.altup_projections.{index}", hidden, hidden)
        shapes |= _linear(f"model.altup_unembed_projections.{index}", hidden, hidden)
    if drafter := spec.drafter:
        shapes |= _linear("pre_projection", hidden, 2 * drafter.target_size)
        shapes |= _linear("post_projection", drafter.target_size, hidden)
        if drafter.centroids:
            shapes |= _linear("masked_embedding.centroids", drafter.centroids, hidden)
            shapes[TOKEN_ORDERING] = (spec.vocab_size,)
    for index, layer in enumerate(spec.layers):
        own = _attention(spec, layer) | _mlp(spec, layer)
        own |= _norms(hidden, "input_layernorm", "post_attention_layernorm")
        if spec.family in GEMMAS:
            own |= _gemma_parts(spec)
        shapes |= _under(f"model.layers.{index}", own)
    return shapes


def spare_tensors(spec: ModelSpec) -> Shapes:
    """What some checkpoints hold and others drop, because nothing reads it."""
    shapes: Shapes = {"lm_head.weight": (spec.vocab_size, spec.hidden_size)} if spec.tied_head else {}
    for index, layer in enumerate(spec.layers):
        own = {} if layer.kv_source is None else _keys_and_values(spec, layer)
        own["rotary_emb.inv_freq"] = (layer.rope.pair_distance,)  # Llama 2 saved its frequencies
        shapes |= _under(f"model.layers.{index}.self_attn", own)
    return shapes


def _attention(spec: ModelSpec, layer: LayerSpec) -> Shapes:
    hidden, q_width = spec.hidden_size, layer.q_heads * layer.head_dim
    if spec.family == "phi3":
        shapes = _linear("qkv_proj", q_width + 2 * layer.kv_heads * layer.head_dim, hidden)
    else:
        shapes = _linear("q_proj", q_width, hidden, spec.qkv_bias)
        if layer.kv_source is None:
            shapes |= _keys_and_values(spec, layer)
    if spec.qk_norm:
        shapes |= _norms(layer.head_dim, "q_norm")
    return _under("self_attn", shapes | _linear("o_proj", hidden, q_width, spec.output_bias))


def _keys_and_values(spec: ModelSpec, layer: LayerSpec) -> Shapes:
    shapes = _norms(layer.head_dim, "k_norm") if spec.qk_norm else {}
    for name in ("k_proj",) if layer.k_eq_v else ("k_proj", "v_proj"):
        shapes |= _linear(name, layer.kv_heads * layer.head_dim, spec.hidden_size, spec.qkv_bias)
    return shapes


def _mlp(spec: ModelSpec, layer: LayerSpec) -> Shapes:
    hidden, width, bias = spec.hidden_size, layer.mlp_width, spec.mlp_bias
    if spec.family == "phi3":
        shapes = _linear("gate_up_proj", 2 * width, hidden)
    else:
        shapes = _linear("gate_proj", width, hidden, bias) | _linear("up_proj", width, hidden, bias)
    return _under("mlp", shapes | _linear("down_proj", hidden, width, bias))


def _gemma_parts(spec: ModelSpec) -> Shapes:
    hidden = spec.hidden_size
    shapes = _norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    if spec.altup:
        streams, rank = spec.altup.streams, spec.laurel_rank
        shapes |= _norms(hidden, "altup.router_norm", "laurel.post_laurel_norm")
        shapes |= _linear("laurel.linear_left", rank, hidden) | _linear("laurel.linear_right", hidden, rank)
        shapes |= _linear("altup.modality_router", streams, hidden)
        shapes |= _linear("altup.prediction_coefs", streams**2, streams)
        shapes |= _linear("altup.correction_coefs", streams, streams)
        shapes["altup.correct_output_scale"] = (hidden,)
    else:
        shapes["layer_scalar"] = (1,)
    if spec.per_layer_dim:
        shapes |= _linear("per_layer_input_gate", spec.per_layer_dim, hidden)
        shapes |= _linear("per_layer_projection", hidden, spec.per_layer_dim)
        shapes |= _norms(hidden, "post_per_layer_input_norm")
    if spec.experts:
        count, width = spec.experts.count, spec.experts.width
        shapes |= _norms(hidden, "pre_feedforward_layernorm_2")
        shapes |= _norms(hidden, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        shapes |= {
            "router.proj.weight": (count, hidden),
            "router.scale": (hidden,),
            "router.per_expert_scale": (count,),
            "experts.gate_up_proj.weight": (count, 2 * width, hidden),
            "experts.down_proj.weight": (count, hidden, width),
        }
    return shapes


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def _norms(width: int, *names: str) -> Shapes:
    return {f"{name}.weight": (width,) for name in names}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
