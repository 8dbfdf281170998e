"""Cut-off, corrupt and lying files get a clear error, quickly and in little memory."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
import transformers
from support.gguf_files import convert, toy_vocabulary, write_gguf
from support.random_models import random_config

from snugllm._config.gguf.header import read_header
from snugllm._config.model.reader import read_spec
from snugllm._errors import ConfigError
from snugllm._frontend.defaults import read_defaults, read_eos_ids
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._weights.sources import open_checkpoint

EXTREMES = (0, 1, 9, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A small model's file, and the length of its header."""
    small = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    config = random_config("gemma4-26b", vocab_size=264, num_experts=2, **small)
    model = transformers.AutoModelForCausalLM.from_config(config)
    architecture, metadata, tensors = convert(model, lambda name, shape: "Q4_0")
    path = tmp_path_factory.mktemp("sound") / "model.gguf"
    write_gguf(path, architecture, metadata | toy_vocabulary(264), tensors)
    open_everything(path)
    return path.read_bytes(), min(tensor.start for tensor in read_header(path).tensors.values())


def open_everything(path):
    open_checkpoint(path, read_spec(path))
    read_defaults(path)
    read_eos_ids(path, Tokenizer(path))


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def header(tensors, keys, body=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + body


def tensor(name, width, kind=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, width, kind, offset)


FAULTS = {
    "does not start as a GGUF": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "GGUF version 1": header(0, 0, version=1),
    "big-endian": header(0, 0, version=3 << 24),
    "claims 1,099,511,627,776 tensors": header(2**40, 0),
    "claims 1,099,511,627,776 keys": header(0, 2**40),
    "claims 1,099,511,627,776 items": header(0, 1, text("a") + struct.pack("<IIQ", 9, 8, 2**40)),
    "runs past the end": header(0, 1, struct.pack("<Q", 2**62)),
    "unknown type 9": header(0, 1, text("a") + struct.pack("<IIQ", 9, 9, 1)),
    "the key 'a' twice": header(0, 2, 2 * (text("a") + struct.pack("<IB", 0, 0))),
    "general.alignment": header(0, 1, text("general.alignment") + struct.pack("<II", 4, 0)),
    "has 99 dims": header(1, 0, text("a") + struct.pack("<I", 99)),
    "'a' in the type IQ2_XXS, which is not supported": header(1, 0, tensor("a", 256, kind=16)),
    "not whole Q4_K blocks": header(1, 0, tensor("a", 32, kind=12)),
    "its tensors need": header(1, 0, tensor("a", 8, offset=2**50)) + bytes(99),
    "misaligned": header(1, 0, tensor("a", 1, offset=3)) + bytes(99),
    "overlap": header(2, 0, tensor("a", 8) + tensor("b", 8)) + bytes(99),
    "the same name": header(2, 0, tensor("a", 8) + tensor("a", 8, offset=32)) + bytes(99),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(tmp_path, message):
    (path := tmp_path / "model.gguf").write_bytes(FAULTS[message])
    with pytest.raises(ConfigError, match=message):
        read_header(path)


@pytest.mark.parametrize(
    ("architecture", "metadata", "message"),
    [
        ("mamba", {}, "architecture 'mamba'"),
        ("clip", {"general.type": "mmproj"}, "Give the model's own file"),
    ],
)
def test_other_contents_are_refused_by_name(tmp_path, architecture, metadata, message):
    path = write_gguf(tmp_path / "model.gguf", architecture, metadata, {"a": np.ones(1, np.float32)})
    with pytest.raises(ConfigError, match=message):
        read_spec(path)


def test_a_file_cut_off_anywhere_is_refused(tmp_path, sound):
    data, header_bytes = sound
    for length in (*range(4, header_bytes, 97), header_bytes, len(data) - 32):
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(ConfigError, match="truncated or damaged"):
            read_spec(path)


def test_random_damage_gives_only_clear_errors_in_bounded_memory(tmp_path, sound):
    (data, header_bytes), rng, refused = sound, random.Random(0), 0
    metadata_bytes = data.index(b"tokenizer.ggml.tokens")
    tracemalloc.start()
    try:
        for turn in range(200):
            damaged, size = bytearray(data), rng.choice((1, 4, 8))
            at = rng.randrange(rng.choice((metadata_bytes, header_bytes)))
            value = rng.choice((*EXTREMES, rng.getrandbits(64)))
            damaged[at : at + size] = value.to_bytes(8, "little")[:size]
            (path := tmp_path / f"{turn}.gguf").write_bytes(damaged)
            try:
                open_everything(path)
            except ConfigError:
                refused += 1
            path.unlink()
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert refused > 100


@pytest.mark.parametrize("value", [0, 2**31 - 1])
def test_no_number_in_the_metadata_is_believed(tmp_path, sound, value):
    data, _ = sound
    (path := tmp_path / "sound.gguf").write_bytes(data)
    numbers = [key for key, own in read_header(path).fields.values.items() if type(own) is int]
    accepted = set()
    for key in numbers:
        at = data.index(text(key)) + len(text(key)) + 4
        (path := tmp_path / f"{key}.gguf").write_bytes(data[:at] + struct.pack("<I", value) + data[at + 4 :])
        try:
            open_everything(path)
            accepted.add(key)
        except ConfigError:
            pass
    assert not {key for key in accepted if key.endswith(("_count", "key_length", "embedding_length"))}


def test_an_importance_matrix_is_refused_by_name(tmp_path):
    path = write_gguf(
        tmp_path / "a.gguf", "llama", {"general.type": "imatrix"}, {"a": np.ones(1, np.float32)}
    )
    path.write_bytes(
        path.read_bytes().replace(b"general.architecture", b"imatrix.chunk_counts")
    )  # it has none
    with pytest.raises(ConfigError, match="only a companion of the type 'imatrix'"):
        read_spec(path)
