"""What is the JAX runner's own: meshes, passes, its pool, the TPU's lowering, and what it refuses."""

import gc
import json
import subprocess
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax.experimental.compilation_cache import compilation_cache
from safetensors.torch import load_file
from support.engines import assert_like_the_oracle, engine_options, fill_pool, generate, open_engine
from support.exporters import FORMATS, export, save
from support.paths import shared
from support.random_models import VOCAB_SIZE, random_config, random_tokens, save_random_model

from snugllm._engine import startup
from snugllm._engine.engine import Engine
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.startup import plan_setup
from snugllm._errors import ConfigError, RequestError
from snugllm._jax import runner
from snugllm._jax.platform import mesh_for, spare_bytes
from snugllm._jax.programs import Program, precompiled, shapes_of, zeros
from snugllm._jax.weights import load_tensors, unpacked

MESH = {"tensor_parallel_size": 2}
EVERY_PART = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Has experts, per-layer embeddings, compact rows, packed tables, and a KV head that two ranks share."""
    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("w4a16")
    save_random_model(plain, "gemma4-26b", **EVERY_PART)
    form = FORMATS["w4a16"]
    return folder, export(plain, folder, form, choose=lambda module: None if "router" in module else form)


@pytest.fixture
def engine(quantized, monkeypatch):
    monkeypatch.setattr(runner, "_DECODE_BUCKETS", (8,))
    with open_engine(quantized[0], "jax", max_num_seqs=11, **MESH) as engine:
        yield engine


def test_a_mesh_of_two_gives_the_oracles_logits_in_several_passes_over_a_pool_of_nans(engine, quantized):
    prompts = [random_tokens(300)] + [random_tokens(3 + seed, seed) for seed in range(1, 11)]

    def addresses():
        return [shard.data.unsafe_buffer_pointer() for shard in engine.runner._pool.addressable_shards]

    fill_pool(engine, 0xFF)
    before = addresses()
    answers = generate(engine, prompts, 8)
    assert addresses() == before  # the pool is updated in place
    assert len(set(before)) == 2
    assert_like_the_oracle(answers, quantized[1], "jax")


def test_no_layer_copies_the_pool(engine):
    programs = {program for program, _ in engine.runner._model.layers}
    compiled = [future.result() for program in programs for future, _ in program._variants.values()]
    pool_bytes = engine.runner._pool.nbytes // 2  # on each device
    assert 0 < max(each.memory_analysis().temp_size_in_bytes for each in compiled) < pool_bytes / 8


def test_programs_are_kept_for_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    random_config("gemma4-12b").save_pretrained(tmp_path)
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}
    with ExitStack() as stack:
        stack.callback(compilation_cache.reset_cache)
        for name, value in settings.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        plan_setup(engine_options(tmp_path, "jax", load_format="dummy"))
        precompiled(lambda: zeros(mesh_for("cpu", 1), (7, 11), "int32"))
    assert list(tmp_path.glob("snugllm/jax/jit_zeros-*"))


@pytest.mark.parametrize("name", ["w4a16-g128-asymmetric", "w4a16-channel-asymmetric", "awq", "gptq"])
def test_other_4_bit_exports_unpack_to_the_oracles_weights(tmp_path, name):
    save_random_model(tmp_path, "gemma4-12b", hidden_size=128, intermediate_size=256)
    oracle = export(tmp_path, tmp_path / name, FORMATS[name])
    setup = plan_setup(engine_options(tmp_path / name, "jax"))

    down = load_tensors(setup, mesh_for("cpu", 1))["model.layers.1.mlp.down_proj"]

    expected = oracle.model.layers[1].mlp.down_proj.weight.detach()
    assert down.words.shape == (128, 256 // 8)
    np.testing.assert_allclose(jax.jit(unpacked, static_argnums=1)(down, "float32"), expected, atol=1e-6)


@pytest.mark.parametrize("donor", ["_layer", "_set_cells", "_record"])
def test_ctrl_c_just_after_a_donation_costs_only_the_open_requests(engine, quantized, monkeypatch, donor):
    call = Program.__call__

    def interrupted(program, *arrays):
        outputs = call(program, *arrays)
        if program.jitted.__name__ == donor:
            raise KeyboardInterrupt
        return outputs

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "__call__", interrupted)
        generate(engine, [random_tokens(40)], 3)
    assert_like_the_oracle(generate(engine, [random_tokens(40)], 3), quantized[1], "jax")


def test_closing_frees_the_weights_and_the_pool_at_once(engine):
    generate(engine, [random_tokens(5)], 2)
    arrays = [weakref.ref(engine.runner._pool), weakref.ref(engine.runner._model.layers[0][1]["places"])]
    gc.disable()
    try:
        engine.close()
        assert [array() is None for array in arrays] == [True, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("model", ["quantized", "E2B at full size"])
def test_every_program_of_a_step_lowers_for_a_tpu(request, monkeypatch, model):
    modules = {}

    def lower(program, *arrays):
        key = program, str(shapes_of(arrays))
        if key not in modules:
            exported = jax.export.export(program.jitted, platforms=["tpu"])(*shapes_of(arrays))
            modules[key] = exported, shapes_of(exported.out_tree.unflatten(exported.out_avals))
        return modules[key][1]

    monkeypatch.setattr(Program, "__call__", lower)
    sizes = {"kv_cache_memory_bytes": 2**32, "dtype": "bfloat16"}
    if model == "quantized":
        folder, options = request.getfixturevalue(model)[0], MESH | {"kv_cache_dtype": "fp8"}
    else:
        folder = shared("gemma4/configs/gemma-4-E2B-it-qat-w4a16-ct")
        options = {"kv_cache_dtype": "int4_per_token_head", "max_model_len": 2**15}
    runner.JaxRunner(plan_setup(engine_options(folder, "jax", load_format="dummy", **sizes, **options)))

    assert {exported.platforms for exported, _ in modules.values()} == {("tpu",)}
    layers = [exported for exported, _ in modules.values() if exported.fun_name == "_layer"]
    assert len(layers) == (4 if model == "quantized" else 6)  # each kind that decodes, and each that writes


@pytest.mark.parametrize(
    ("shape", "fields", "options", "message"),
    [
        ("llama", {}, {}, "llama models"),
        ("gemma3n", {}, {}, "gemma3n models"),
        ("gemma4-e2b", {"quantization_config": FORMATS["nvfp4"].config()}, {}, "nvfp4 weights"),
        (
            "gemma4-e2b",
            {"quantization_config": FORMATS["w4a16-g128-actorder"].config()},
            {},
            "activation order",
        ),
        ("gemma4-e2b", {}, {"quantization": "fp8"}, "fp8 weights"),
        ("gemma4-e2b", {}, {"kv_cache_dtype": "int4_recent_int8"}, "the int4_recent_int8 cache"),
        ("gemma4-e2b", {}, {"dtype": "half"}, "float16"),
        ("gemma4-e2b", {}, {"enforce_eager": True}, "enforce_eager"),
        ("gemma4-e2b", {}, {"attention_backend": "TRITON_ATTN"}, "attention_backend"),
        ("gemma4-e2b", {}, MESH | {"nnodes": 2, "master_addr": "127.0.0.1"}, "nnodes"),
        ("gemma4-e2b", {"intermediate_size": 104}, MESH, "unevenly"),
        ("gemma4-e2b", {}, {"tensor_parallel_size": 4}, "JAX sees 2"),
        ("gemma4-e2b", {}, {"runtime": "tensorflow"}, "Unknown runtime"),
    ],
)
def test_what_it_lacks_is_refused_by_name_before_weights_load(tmp_path, shape, fields, options, message):
    random_config(shape, **fields).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Engine(engine_options(tmp_path, "jax", **options))


def test_a_checkpoints_kv_scales_are_refused(tmp_path):
    save_random_model(tmp_path, "gemma4-12b")
    tensors = load_file(tmp_path / "model.safetensors") | {
        "model.layers.0.self_attn.k_scale": torch.tensor(2.0)
    }
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    save(tmp_path / "scaled", tensors, json.loads((tmp_path / "config.json").read_text()), scheme)
    with pytest.raises(ConfigError, match="KV scales"):
        Engine(engine_options(tmp_path / "scaled", "jax"))


def test_images_are_refused_by_name():
    setup = plan_setup(engine_options(shared("gemma4/configs/gemma-4-E2B-it"), "jax", load_format="dummy"))
    with pytest.raises(RequestError, match="jax runtime serves text only"):
        MediaLimits(setup.media).modality("image", 1)


@pytest.mark.parametrize(
    ("chip", "options", "chosen"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"runtime": "torch"}, False),
        (True, {"device": "cpu"}, False),
    ],
)
def test_a_tpu_host_chooses_jax(tmp_path, monkeypatch, chip, options, chosen):
    (tmp_path / "libtpu.py").touch()
    (tmp_path / ("accel0" if chip else "other")).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(startup, "_TPU_FILES", [f"{tmp_path}/accel[0-9]*"])
    assert startup.uses_jax(startup.EngineOptions("model", **options)) == chosen


def test_without_jax_torch_serves_and_the_option_says_what_to_install(tmp_path):
    random_config("gemma4-12b").save_pretrained(tmp_path)
    script = """if True:
        import sys
        sys.modules["jax"] = None
        from snugllm import LLM
        options = dict(device="cpu", load_format="dummy", skip_tokenizer_init=True)
        LLM(sys.argv[1], **options)
        print("started")
        LLM(sys.argv[1], runtime="jax", **options)
    """
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ran.stdout.endswith("started\n")
    assert "pip install 'snugllm[jax]'" in ran.stderr


def test_a_tpus_cache_is_its_share_of_the_fullest_chip_less_room_to_work(tmp_path):
    random_config("gemma4-12b").save_pretrained(tmp_path)
    options = engine_options(tmp_path, "jax", load_format="dummy", gpu_memory_utilization=0.5)
    stats = [{"bytes_limit": 32 * 2**30, "bytes_in_use": used * 2**30} for used in (4, 5)]
    chips = SimpleNamespace(devices=np.array([SimpleNamespace(memory_stats=own.copy) for own in stats]))
    spare = spare_bytes(replace(plan_setup(options), device="tpu"), chips, 8)
    assert 8.99 < spare / 2**30 < 9
