"""Google's mobile checkpoints, for transformers, which is their oracle, and as compressed-tensors."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.engines import generate, open_engine
from support.logits import CHUNKS, SEQUENCES
from support.media_models import save_media_model
from support.model_driver import ModelDriver
from support.random_models import oracle_logits, random_config, randomize

from snugllm._config.media import read_media_spec
from snugllm._config.model.reader import read_spec
from snugllm._config.model.split import split_model
from snugllm._config.options import EngineOptions
from snugllm._models.towers import Towers, without_absent_towers
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.cutting import cut_plain
from snugllm._weights.sources import open_checkpoint

gemma_quant = pytest.importorskip("transformers.integrations.gemma_quant")

CPU = torch.device("cpu")
# As E2B has them, but for the number of layers.
SETTINGS = {
    "quant_method": "gemma",
    "num_bits": 4,
    "quantize_embeddings": True,
    "module_quant_configs": {
        "^lm_head$": {"num_bits": 2},
        r"model\.embed_tokens$": {"num_bits": 2},
        r"layers\.[0-2]\.mlp\.": {"num_bits": 4},
        r"layers\.\d+\.mlp\.": {"num_bits": 2},
        r"per_layer_(input_gate|projection)$": {"num_bits": 8},
        "vision_tower": {"num_bits": 8},
        "audio_tower": {"num_bits": 2},
    },
    "modules_to_not_convert": [
        *(
            "model.vision_tower.patch_embedder",
            "model.audio_tower.subsample_conv_projection",
            "relative_k_proj",
        ),
        *(
            "model.audio_tower.output_proj",
            "model.embed_audio",
            "model.embed_vision",
            "per_layer_model_projection",
        ),
    ],
}


@torch.no_grad()
def quantize(model, step):
    """Random codes, and about this step for every activation. Returns the checkpoint's tensors."""
    config = transformers.GemmaQuantizationConfig(**SETTINGS)
    gemma_quant.replace_with_quant_layers(model, config, SETTINGS["modules_to_not_convert"])
    torch.manual_seed(0)
    for name, module in model.named_modules():
        if isinstance(module, gemma_quant.QuantizedLinear):
            codes, scales = module.weight, module.weight_scale
            module.input_activation_scale.uniform_(step, 2 * step)
            module.output_activation_scale.uniform_(step, 2 * step).mul_(name != "lm_head")
        elif isinstance(module, gemma_quant.QuantizedEmbedding):
            groups = module.embedding_dim // 16 if name.endswith("per_layer") else 1
            module.embedding_scale.data = torch.empty(module.num_embeddings, groups)
            codes, scales = module.embedding_quantized, module.embedding_scale
        else:
            continue
        codes.view(torch.uint8).random_(0, 256)
        columns = codes.shape[1] * 8 // module.num_bits
        scales.uniform_(2, 4).mul_(columns**-0.5 / 2**module.num_bits)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def as_compressed_tensors(model, tensors):
    static = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": True, "dynamic": False}
    groups = {}
    for name, module in model.named_modules():
        if not hasattr(module, "num_bits"):
            continue
        table, bits = hasattr(module, "embedding_scale"), module.num_bits
        codes = tensors.pop(f"{name}.{'embedding_quantized' if table else 'weight'}")
        tensors[f"{name}.{'weight' if bits == 8 else 'weight_packed'}"] = (
            codes if bits == 8 else codes.view(torch.int32)
        )
        weights = {"num_bits": bits, "type": "int", "strategy": "channel"}
        groups[name] = {"targets": [name], "format": "int-quantized" if bits == 8 else "pack-quantized"}
        if table:
            tensors[f"{name}.weight_scale"] = tensors.pop(f"{name}.embedding_scale")
            weights |= {"strategy": "group", "group_size": 16} if name.endswith("per_layer") else {}
        else:
            groups[name] |= {"input_activations": static, "output_activations": static}
            for side in "input", "output":
                tensors[f"{name}.{side}_scale"] = tensors.pop(f"{name}.{side}_activation_scale").view(1)
        groups[name]["weights"] = weights
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def save(folder, model, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


def save_text_model(folder, form, step):
    config = random_config("gemma4-e2b", tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomize(model)
    tensors = quantize(model, step) | {"model.layers.0.self_attn.k_cache_scale": torch.ones(())}
    save(
        folder, model, tensors, SETTINGS if form == "transformers" else as_compressed_tensors(model, tensors)
    )
    return model


@pytest.mark.parametrize("step", [0, 0.01], ids=["uncalibrated", "clipping"])
@pytest.mark.parametrize("form", ["transformers", "compressed-tensors"])
def test_logits(tmp_path, form, step):
    oracle = save_text_model(tmp_path, form, step)
    expected = [oracle_logits(oracle, tokens) for tokens in SEQUENCES]
    logits = ModelDriver(tmp_path).run(SEQUENCES, CHUNKS)
    errors = torch.stack([(row - expected[slot][at]).abs().max() for (slot, at), row in logits.items()])
    # A value halfway between two steps may go either way, and all that follows it then differs a little.
    assert errors.quantile(0.1 if step else 1.0) < 1e-4
    assert errors.max() < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_engine_on_a_gpu_stays_near_the_oracle(tmp_path, dtype):
    oracle = save_text_model(tmp_path, "transformers", 0.02)
    with open_engine(tmp_path, "cuda", dtype=dtype) as engine:
        [answer] = generate(engine, [SEQUENCES[0]], 20)
    logits = oracle_logits(oracle, answer.prompt + answer.tokens[:-1])[-20:]
    assert (logits.amax(-1) - logits[range(20), answer.tokens]).mean() < 0.1


def test_each_rank_gets_its_part(tmp_path):
    save_text_model(tmp_path, "transformers", 0.01)
    spec = read_spec(tmp_path)
    whole, share = open_checkpoint(tmp_path, spec), split_model(spec, 2)[1]
    own = open_checkpoint(tmp_path, spec, cuts=share.cuts)
    for name, cut in share.cuts.items():
        place = name.removesuffix(".weight"), share.shapes[name], CPU, torch.float32
        expected = cut_plain(dequantize(whole.matrix(*place), torch.float32), cut)
        assert torch.equal(dequantize(own.matrix(*place), torch.float32), expected), name


@torch.no_grad()
def test_towers(tmp_path):
    model = save_media_model(tmp_path, "e2b").oracle
    save(tmp_path, model, quantize(model, 0.005), SETTINGS)
    spec = without_absent_towers(read_media_spec(tmp_path, EngineOptions(str(tmp_path))), tmp_path)
    towers = Towers(spec, model.config.text_config.hidden_size, tmp_path, CPU, torch.float32)
    torch.manual_seed(0)
    for kind, features in (
        ("image", model.model.get_image_features),
        ("audio", model.model.get_audio_features),
    ):
        blank, places = towers.blank(kind, 6)
        values = (
            torch.randint(256, blank.shape, dtype=torch.uint8)
            if kind == "image"
            else torch.randn(blank.shape)
        )
        expected = features(
            values[None] / (255 if kind == "image" else 1), torch.tensor(places.copy())[None]
        ).pooler_output
        found = towers(kind, (values.numpy(), places))
        assert (found - torch.cat(list(expected)).view_as(found)).norm() < 0.01 * found.norm()
