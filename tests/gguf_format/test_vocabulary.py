"""The tokenizer, the template, the end ids and the sampling defaults come from the file."""

import json
import lzma

import pytest
import tokenizers
from support.gguf_files import toy_vocabulary, write_gguf
from support.paths import shared
from tokenizers import pre_tokenizers, trainers

from snugllm._config.model_files import read_json
from snugllm._errors import ConfigError
from snugllm._frontend.defaults import read_defaults
from snugllm._frontend.text.tokenizer import Tokenizer

TEXTS = ["Hello world", " it's 12345,\n\n  they'RE   done \t\r\n", "日本語 🙂 café", "a<|im_end|> b<think>"]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def write_vocabulary(folder, architecture, **values):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return write_gguf(folder / "vocabulary.gguf", architecture, metadata, {})


def lists_of(content):
    """The vocabulary in a tokenizer.json, as the converter stores it."""
    added = {token["content"]: token for token in content["added_tokens"]}
    ids = content["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [1 if token not in added else 3 if added[token]["special"] else 4 for token in tokens]
    return {"tokens": tokens, "token_type": types, "merges": list(map(" ".join, content["model"]["merges"]))}


def test_gemma_4_s_real_vocabulary(tmp_path):
    folder = shared("gemma4/tokenizer")
    content = json.loads(lzma.decompress((folder / "tokenizer.json.xz").read_bytes()))
    lists = lists_of(content)
    lists["token_type"][1] = 1  # as some files have <eos>
    lists["token_type"][lists["tokens"].index("<|channel>")] = 4
    path = write_vocabulary(tmp_path, "gemma4", model="gemma4", bos_token_id=2, eos_token_id=106, **lists)
    tokenizer = Tokenizer(path)
    for text, ids in map(dict.values, json.loads((folder / "vectors.json").read_bytes())):
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text
    assert tokenizer.all_special_ids == [token["id"] for token in content["added_tokens"]]
    assert tokenizer.encode("<bos>Hi") == tokenizer.encode("Hi") == [2, *tokenizer.encode("Hi", False)]
    assert read_json(path / "generation_config.json")["eos_token_id"] == [106, 1, 50]


@pytest.mark.parametrize("name", ["smollm", "llama-bpe", "qwen2"])
def test_byte_level_vocabularies(tmp_path, name):
    original = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=name == "llama-bpe"))
    pattern = tokenizers.Regex(LLAMA3 if name == "llama-bpe" else LLAMA3.replace("{1,3}", ""))
    first = pre_tokenizers.Digits(True) if name == "smollm" else pre_tokenizers.Split(pattern, "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "smollm")
    original.pre_tokenizer = (
        as_bytes if name == "smollm" else pre_tokenizers.ByteLevel(False, use_regex=False)
    )
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    original.train_from_iterator(TEXTS, trainer)  # its merges cross the borders that the rules then draw
    original.pre_tokenizer = pre_tokenizers.Sequence([first, as_bytes])
    original.add_special_tokens(["<|begin|>", "<|im_end|>"])
    original.add_tokens(["<think>"])
    lists, bos = lists_of(json.loads(original.to_str())), original.token_to_id("<|begin|>")
    lists["tokens"].append("[PAD333]"), lists["token_type"].append(5)
    path = write_vocabulary(tmp_path, "llama", model="gpt2", pre=name, bos_token_id=bos, **lists)
    tokenizer = Tokenizer(path)
    for text in TEXTS:
        assert tokenizer.encode(text) == [bos] * (name == "llama-bpe") + original.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text), True) == text.replace("<|im_end|>", "")
    assert len(tokenizer) == original.get_vocab_size()
    assert read_json(path / "generation_config.json")["eos_token_id"] == [bos + 1]


def test_sentencepiece_merges_follow_the_scores(tmp_path):
    scores = {
        "<unk>": 0,
        "<s>": 0,
        "<0x21>": 0,
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -3,
        "bc": -1,
        "▁a": -2,
    }
    path = write_vocabulary(
        tmp_path,
        "llama",
        model="llama",
        tokens=list(scores),
        scores=list(map(float, scores.values())),
        token_type=[2, 3, 6] + [1] * 7,
        bos_token_id=1,
    )
    tokenizer = Tokenizer(path)
    ids = tokenizer.encode("abc!ab")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁a", "bc", "<0x21>", "ab"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc!ab"


def test_an_unknown_pre_tokenizer_is_not_guessed(tmp_path):
    path = write_vocabulary(tmp_path, "llama", model="gpt2", pre="new", tokens=["a"], token_type=[1])
    with pytest.raises(ConfigError, match=r"pre-tokenizer 'new'.*Point `tokenizer` at"):
        Tokenizer(path)


def test_templates_and_sampling_defaults(tmp_path):
    metadata = toy_vocabulary(264) | {
        "tokenizer.chat_template.tool_use": "{{ tools | length }} tool",
        "tokenizer.ggml.suppress_tokens": [7, 8],
        **{"general.sampling.temp": 0.7, "general.sampling.top_k": 64, "general.sampling.top_p": 0.95},
    }
    path = write_gguf(tmp_path / "model.gguf", "gemma4", metadata, {})
    tokenizer, messages = Tokenizer(path), [{"role": "user", "content": "Hi"}]
    assert tokenizer.render_chat(messages).text == "<bos>user: Hi<end>assistant: "
    assert (
        tokenizer.render_chat(messages, tools=[{"type": "function", "function": {"name": "f"}}]).text
        == "1 tool"
    )
    defaults = read_defaults(path)
    assert defaults.params == {"temperature": 0.7, "top_k": 64, "top_p": 0.95}
    assert defaults.suppressed_token_ids == (7, 8)
