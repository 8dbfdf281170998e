"""A file that a download left partly blank is refused, and a good file's own zeros are not."""

import numpy as np
import pytest
import torch
import transformers
from support.gguf_files import convert, toy_vocabulary, write_gguf
from support.model_driver import ModelDriver
from support.paths import shared
from support.random_models import random_config, randomize

from snugllm._config.gguf.header import read_header
from snugllm._config.model.reader import read_spec
from snugllm._errors import ConfigError
from snugllm._weights.gguf.checkpoint import stored_data
from snugllm._weights.sources import open_checkpoint

TABLE, EXPERTS, DOWN = "token_embd.weight", "blk.1.ffn_gate_up_exps.weight", "blk.1.ffn_down.weight"
WORDS, UNUSED = range(400, 700), range(700, 1024)
REFUSAL = "download that did not finish"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 64}
    config = random_config("gemma4-26b", vocab_size=UNUSED.stop, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    architecture, metadata, tensors = convert(model, lambda name, _: None if "gate_inp" in name else "Q8_0")
    vocabulary = toy_vocabulary(UNUSED.stop)
    vocabulary["tokenizer.ggml.tokens"][WORDS.start : WORDS.stop] = [f"word{index}" for index in WORDS]
    path = tmp_path_factory.mktemp("good") / "model.gguf"
    return write_gguf(path, architecture, metadata | vocabulary, tensors)


def blanked(good, folder, name, first_row, end_row):
    """A copy with zeros over these rows of a tensor, which need not be whole."""
    tensor, data = read_header(good).tensors[name], np.fromfile(good, np.uint8)
    start, stop = (min(int(row * tensor.row_bytes), tensor.size) for row in (first_row, end_row))
    data[tensor.start + start : tensor.start + stop] = 0
    data.tofile(path := folder / "model.gguf")
    return path


@pytest.mark.parametrize(
    ("name", "first_row", "end_row"),
    [
        (TABLE, 450, 550),
        (TABLE, 0, 9999),
        (TABLE, 10.5, 100),
        (EXPERTS, 100.5, 170),
        (EXPERTS, 100, 170.5),
        (EXPERTS, 128, 9999),
        ("blk.1.ffn_down_exps.weight", 3.2, 300.7),
        (DOWN, 20.5, 120.5),
        (DOWN, 0, 5.5),
        (DOWN, 250.5, 9999),
        ("blk.1.ffn_up.weight", 0, 9999),
        ("output_norm.weight", 0, 1),
    ],
)
def test_a_hole_is_refused(good, tmp_path, name, first_row, end_row):
    with pytest.raises(ConfigError, match=f"{name} has a run of zeros"):
        ModelDriver(blanked(good, tmp_path, name, first_row, end_row))


@pytest.mark.parametrize(
    ("name", "first_row", "end_row"),
    [(TABLE, UNUSED.start - 11, UNUSED.stop), (TABLE, 0, 200), (EXPERTS, 128, 256), (DOWN, 0, 9999)],
    ids=["unused tokens", "special and byte tokens", "a dead expert", "a layer that is turned off"],
)
def test_a_good_file_s_zeros_load(good, tmp_path, name, first_row, end_row):
    path = blanked(good, tmp_path, name, first_row, end_row)
    ModelDriver(path)
    header = read_header(path)
    assert not stored_data(header.tensors[name], header).flatten(0, -2)[first_row:end_row].any()


def test_padding_on_both_sides_of_a_matrix_is_no_hole(tmp_path):
    padded = np.pad(np.ones((200, 200), np.float32), (0, 56))
    header = read_header(write_gguf(tmp_path / "mmproj.gguf", "clip", {}, {"v.weight": padded}))
    assert torch.equal(stored_data(header.tensors["v.weight"], header), torch.from_numpy(padded))


def test_a_blank_tail_is_refused_before_any_weight_is_loaded(tmp_path):
    data = shared("tiny/gguf/gemma4-dense-Q4_K_M.gguf").read_bytes()
    (path := tmp_path / "model.gguf").write_bytes(data[: len(data) * 4 // 5].ljust(len(data), b"\0"))
    with pytest.raises(ConfigError, match=REFUSAL):
        open_checkpoint(path, read_spec(path))
