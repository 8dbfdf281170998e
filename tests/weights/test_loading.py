import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.random_models import random_config, save_random_model
from torch.multiprocessing.reductions import StorageWeakRef

from snugllm._config.model.reader import read_spec
from snugllm._errors import ConfigError
from snugllm._models.load import load_model
from snugllm._ops.reference import ReferenceOps
from snugllm._weights.checkpoint import Checkpoint
from snugllm._weights.files import MappedFiles, read_headers

UP = "model.layers.1.mlp.up_proj.weight"


def load(folder, dtype=torch.float32):
    return load_model(read_spec(folder), folder, ReferenceOps(), "cpu", dtype, seed=0)


def rewrite(folder, changes):
    """Set tensors of a one-file checkpoint. None removes one."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def refusal(folder):
    """The error, which must come from the headers alone."""
    with pytest.raises(ConfigError) as caught:
        Checkpoint(folder, read_spec(folder))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def shards(tmp_path):
    save_random_model(tmp_path, "llama", max_shard_size="100KB")
    paths = sorted(tmp_path.glob("*.safetensors"))
    assert len(paths) > 2
    return paths


def test_projections_are_fused_and_cast(tmp_path):
    theirs = save_random_model(tmp_path, "qwen2", max_shard_size="20KB").model.layers[1].self_attn
    [(_, weight, bias)] = load(tmp_path, torch.bfloat16).layers[1].attention.qkv.parts
    parts = (theirs.q_proj, theirs.k_proj, theirs.v_proj)
    assert torch.equal(weight, torch.cat([part.weight for part in parts]).bfloat16())
    assert torch.equal(bias, torch.cat([part.bias for part in parts]).bfloat16())


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ("llama", {UP: None}, f"lacks {UP}"),
        ("llama", {"lm_head.weight": None}, "lacks lm_head.weight"),
        ("gemma4-31b", {"model.layers.2.layer_scalar": None}, "lacks model.layers.2.layer_scalar"),
        ("gemma4-e2b", {"model.layers.2.self_attn.k_proj.weight": None}, "lacks model.layers.2.self_attn.k_"),
        ("llama", {"model.layers.2.mlp.bias": torch.ones(1)}, "unexpected tensor 'model.layers.2.mlp.bias'"),
        (
            "gemma4-31b",
            {"model.layers.1.self_attn.v_proj.weight": torch.ones(128, 64)},
            "unexpected .*v_proj",
        ),
        ("llama", {UP: torch.ones(64, 96)}, re.escape(f"{UP}, [64, 96] in place of [96, 64]")),
        ("llama", {UP: torch.ones(96, 64, dtype=torch.int8)}, f"mistyped tensor {UP}, I8 in place of BF16"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, shape, changes, message):
    save_random_model(tmp_path, shape)
    rewrite(tmp_path, changes)
    assert re.search(message, refusal(tmp_path))


def test_a_tied_head_and_saved_frequencies_are_passed_over(tmp_path):
    embedding = save_random_model(tmp_path, "qwen2").lm_head.weight.detach()
    spare = {"lm_head.weight": embedding, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    rewrite(tmp_path, spare)
    model = load(tmp_path)
    assert model.head is model.embedding
    assert torch.equal(model.head.linear.weight, embedding)


@pytest.mark.parametrize("indexed", [True, False])
def test_other_copies_of_the_weights_are_passed_over(tmp_path, shards, indexed):
    expected = load(tmp_path).head.linear.weight
    save_file({"output.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert torch.equal(load(tmp_path).head.linear.weight, expected)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_shard(tmp_path, shards, kept):
    shards[1].write_bytes(shards[1].read_bytes()[:kept])
    assert f"{shards[1]} is truncated" in refusal(tmp_path)


def test_an_lfs_pointer(tmp_path, shards):
    shards[0].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert "git lfs pull" in refusal(tmp_path)


def test_a_missing_shard(tmp_path, shards):
    shards[2].unlink()
    assert f"Cannot read {shards[2]}" in refusal(tmp_path)


def test_a_tensor_in_two_shards(tmp_path, shards):
    shards[1].write_bytes(shards[0].read_bytes())
    assert "is in both" in refusal(tmp_path)


def test_a_shard_may_exceed_the_hosts_memory_and_have_unaligned_tensors(tmp_path):
    hole = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + 1
    values = torch.arange(6.0).view(2, 3)
    tensors = {
        "hole": {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]},
        "values": {"dtype": "F32", "shape": [2, 3], "data_offsets": [hole, hole + values.nbytes]},
    }
    header, path = json.dumps(tensors).encode().ljust(256), tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(hole, os.SEEK_CUR)
        file.write(values.numpy().tobytes())
    found = MappedFiles(read_headers(tmp_path)).read("values")
    path.unlink()
    assert torch.equal(found, values) and found.data_ptr() % 4 == 0


def test_every_plain_type_is_read_as_the_library_wrote_it(tmp_path):
    floats = ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
    names = ["bool", *floats, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
    tensors = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in names}
    save_file(tensors, tmp_path / "model.safetensors")
    files = MappedFiles(read_headers(tmp_path))
    for name, tensor in tensors.items():
        found = files.read(name)
        assert (found.dtype, found.tolist()) == (tensor.dtype, tensor.tolist())


def test_a_tensors_pages_go_before_the_next_is_read(tmp_path, shards, monkeypatch):
    given, held, read = [], [], MappedFiles.read

    def watched(files, name):
        held.append(sum(not storage.expired() for storage in given))
        tensor = read(files, name)
        given.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(MappedFiles, "read", watched)
    load(tmp_path)
    assert set(held) == {0}


def test_no_safetensors(tmp_path):
    random_config("llama").save_pretrained(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    assert "holds no safetensors" in refusal(tmp_path)


def test_dummy_weights_are_seeded_and_at_a_trained_scale(tmp_path):
    random_config("gemma4-26b").save_pretrained(tmp_path)
    spec = read_spec(tmp_path)
    first, again, other = (
        load_model(spec, None, ReferenceOps(), "cpu", torch.bfloat16, seed).layers[0] for seed in (1, 1, 2)
    )
    assert torch.equal(first.feed_forward.experts.weights.down, again.feed_forward.experts.weights.down)
    assert not torch.equal(first.feed_forward.experts.weights.down, other.feed_forward.experts.weights.down)
    for matrix in (
        first.attention.qkv.parts[0].weight,
        first.feed_forward.mlp.down.weight,
        first.feed_forward.experts.weights.gate_up,
    ):
        assert matrix.dtype == torch.bfloat16
        assert matrix.float().std() == pytest.approx(0.02, rel=0.05)
    for ones in (
        first.input_norm.weight,
        first.attention.query_norm,
        first.scalar,
        first.feed_forward.experts.weights.scales,
    ):
        assert (ones == 1).all()
    assert (first.attention.key_norm == 0.1).all()
