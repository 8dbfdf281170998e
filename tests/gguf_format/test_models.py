"""A lone GGUF file gives transformers' logits for the weights that it holds."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from support.drafters import ALWAYS, oracle_drafts, record_drafts, save_random_drafter
from support.engines import generate, open_engine
from support.gguf_files import convert, write_gguf
from support.logits import worst_error
from support.model_driver import ModelDriver
from support.paths import shared
from support.random_models import SHAPES, random_config, random_tokens, randomize
from support.tiny import DEVICES, LONGEST_ANSWER, MAX_MODEL_LEN, POOL_BYTES, tiny_cases, user_says

from snugllm import LLM, SamplingParams
from snugllm._cli import main
from snugllm._config.gguf.tensor_types import QUANTIZED
from snugllm._config.model.reader import read_spec
from snugllm._config.model.size import weight_bytes
from snugllm._config.model.split import split_model
from snugllm._config.offload import Offload
from snugllm._errors import ConfigError
from snugllm._ops.reference.packed import dequantize
from snugllm._weights.cutting import cut_plain
from snugllm._weights.loader import Weights
from snugllm._weights.sources import open_checkpoint

TOLERANCE = 3e-4
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0} | {
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {name: (name, {}) for name in SHAPES} | {
    "mistral": ("mistral", {"sliding_window": None}),  # the converter keeps no window for it
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
}


def random_model(shape, **overrides):
    model = transformers.AutoModelForCausalLM.from_config(
        random_config(shape, **overrides), attn_implementation="eager"
    )
    randomize(model.eval())
    return model


def every_type():
    """Takes the types in turn, so neighbours differ. The embedding table is Q6_K where its rows allow."""
    wide = itertools.cycle(QUANTIZED)
    narrow = itertools.cycle(name for name, kind in QUANTIZED.items() if kind.weights == 32)

    def type_of(name, shape):
        if shape[-1] % 32 or "gate_inp" in name or "altup" in name:
            return None
        if name == "token_embd.weight" and shape[-1] % 256 == 0:
            return "Q6_K"
        return next(narrow if shape[-1] % 256 else wide)

    return type_of


@pytest.fixture(scope="module")
def with_experts():
    model = random_model("gemma4-26b", hidden_size=256, intermediate_size=256, moe_intermediate_size=64)
    return model, *convert(model, every_type())


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family(tmp_path, variant):
    shape, overrides = VARIANTS[variant]
    model = random_model(shape, **overrides)
    path = write_gguf(tmp_path / "model.gguf", *convert(model, every_type()))
    assert worst_error(ModelDriver(path), model) < TOLERANCE


def test_experts_and_every_type_in_a_split_set(tmp_path, with_experts):
    model, architecture, metadata, tensors = with_experts
    assert {tensor[1] for tensor in tensors.values() if isinstance(tensor, tuple)} == QUANTIZED.keys()
    write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors, split_max_tensors=40)
    first, *_, last = sorted(tmp_path.iterdir())
    assert worst_error(ModelDriver(first), model) < TOLERANCE
    stored = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert weight_bytes(read_spec(first), 2) == pytest.approx(stored, rel=0.05)
    last.unlink()
    with pytest.raises(ConfigError, match=f"{last.name} is missing"):
        read_spec(first)


def test_gate_and_up_experts_may_be_apart(tmp_path, with_experts):
    model, architecture, metadata, tensors = with_experts
    apart = {name: tensor for name, tensor in tensors.items() if "gate_up_exps" not in name}
    for name in tensors.keys() - apart.keys():
        data, kind = tensors[name]
        for half, rows in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
            apart[name.replace("gate_up", half)] = rows, kind
    path = write_gguf(tmp_path / "model.gguf", architecture, metadata, apart)
    assert worst_error(ModelDriver(path), model) < TOLERANCE
    assert weight_bytes(read_spec(path), 2) == pytest.approx(path.stat().st_size, rel=0.05)


def test_q_k_and_v_may_be_joined(tmp_path):
    model = random_model("llama", attention_bias=True)
    architecture, metadata, tensors = convert(model)
    for layer, last in itertools.product((0, 1), ("weight", "bias")):
        parts = [tensors.pop(f"blk.{layer}.attn_{side}.{last}") for side in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.{last}"] = np.concatenate(parts)
    path = write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors)
    assert worst_error(ModelDriver(path), model) < TOLERANCE


def test_the_per_layer_table_may_be_in_a_file_of_its_own(tmp_path):
    model = random_model("gemma4-e4b")
    architecture, metadata, tensors = convert(model)
    table = {"per_layer_token_embd.weight": tensors.pop("per_layer_token_embd.weight")}
    path = write_gguf(tmp_path / "no-ple-model.gguf", architecture, metadata, tensors)
    with pytest.raises(ConfigError, match=r"Put its ple-\*\.gguf file in the same folder"):
        read_spec(path)
    write_gguf(tmp_path / "ple-model.gguf", architecture, {}, table)
    assert worst_error(ModelDriver(path), model) < TOLERANCE


def test_each_rank_gets_its_part_of_every_tensor(tmp_path, with_experts):
    model, *contents = with_experts
    path = write_gguf(tmp_path / "model.gguf", *contents)
    spec, state = read_spec(path), model.state_dict()
    for share in split_model(spec, 2):
        source = open_checkpoint(path, spec, cuts=share.cuts)
        weights = Weights(source, share.shapes, torch.device("cpu"), torch.float32)
        for name, cut in share.cuts.items():
            module = name.removesuffix(".weight")
            expected = cut_plain(state.get(name, state.get(module)), cut)
            assert torch.equal(dequantize(weights.matrix(module), torch.float32), expected), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blk.1.ffn_down.weight": None}, "lacks model.layers.1.mlp.down_proj.weight"),
        ({"blk.0.ssm_a": np.ones(4, np.float32)}, "unexpected tensor 'blk.0.ssm_a'"),
        ({"output_norm.weight": np.ones(9, np.float32)}, r"output_norm.weight as \[9\] in place of \[256\]"),
    ],
)
def test_tensors_that_do_not_fit_the_metadata_are_refused(tmp_path, with_experts, change, message):
    _, architecture, metadata, tensors = with_experts
    changed = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    with pytest.raises(ConfigError, match=message):
        ModelDriver(write_gguf(tmp_path / "model.gguf", architecture, metadata, changed))


def test_an_mtp_file_in_the_model_s_folder_drafts_as_transformers_does(tmp_path):
    target = random_model("gemma4-31b")
    drafter = save_random_drafter(tmp_path / "checkpoint", target.config)
    for name, model in ("model.gguf", target), ("mtp-model.gguf", drafter):
        write_gguf(tmp_path / name, *convert(model, every_type()))
    with open_engine(tmp_path, "cpu", speculative_config={"model": str(tmp_path), **ALWAYS}) as engine:
        seen = record_drafts(engine)
        [answer] = generate(engine, [random_tokens(20)], 6)
    text = answer.prompt + answer.tokens
    assert seen and seen == [(at, oracle_drafts(target, drafter, text[: at + 1], 4)) for at, _ in seen]


@pytest.mark.gpu
def test_offloading_changes_nothing(tmp_path, monkeypatch, with_experts):
    path = write_gguf(tmp_path / "model.gguf", *with_experts[1:])

    def answers():
        with open_engine(path, "cuda") as engine:
            in_host = engine.runner.model.layers[0].attention.qkv.in_host
            return in_host, [generate(engine, [random_tokens(length)], 12) for length in (9, 300)]

    _, expected = answers()
    everything = Offload(tables=True, expert_layers=4, expert_slots=3, dense_layers=3)
    monkeypatch.setattr("snugllm._engine.fitting.Fitter._idle_weights", lambda _: everything)
    assert answers() == (True, expected)


def test_plan_counts_the_file_s_weights(tmp_path, with_experts, capsys):
    path = write_gguf(tmp_path / "model-Q4_K_M.gguf", *with_experts[1:])
    assert main(["plan", f"{tmp_path}:q4_k_m", "--gpu-memory", "8GiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["weight_bytes"] == pytest.approx(path.stat().st_size, rel=0.05)


@pytest.mark.parametrize("name", ["gemma4-dense-Q4_K_M.gguf", "gemma4-shared-Q4_0.gguf"])
@pytest.mark.parametrize("device", DEVICES)
def test_llama_cpp_s_own_files_give_the_right_answers(tmp_path, device, name):
    (tmp_path / name).symlink_to(shared(f"tiny/gguf/{name}"))
    llm = LLM(str(tmp_path), device=device, max_model_len=MAX_MODEL_LEN, kv_cache_memory_bytes=POOL_BYTES)
    cases = tiny_cases()[:: 1 if device == "cuda" else 7]
    params = SamplingParams(temperature=0, max_tokens=LONGEST_ANSWER)
    outputs = llm.chat([user_says(case["user"]) for case in cases], params, use_tqdm=False)
    assert [output.outputs[0].text for output in outputs] == [case["answer"] for case in cases]
