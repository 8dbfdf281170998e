"""Prompts and token bytes, against transformers where it has an answer."""

import pickle

import pytest
import tokenizers
import transformers
from support.paths import shared
from support.toy import BOS, ids_of, save_toy_tokenizer

from snugllm._errors import ConfigError, RequestError
from snugllm._frontend.text.token_bytes import TokenBytes
from snugllm._frontend.text.tokenizer import Tokenizer

TEXT = "A river,  日本 🙂\n\tnaïve \ufffd 12.5"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the <weather> in 日本",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "City"}}},
    },
}


def tool_round(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather in Lima?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21"},
    ]


@pytest.fixture
def toy(tmp_path):
    save_toy_tokenizer(tmp_path)
    return Tokenizer(tmp_path)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_every_prompt_has_exactly_one_start_token(tmp_path, adds_bos):
    save_toy_tokenizer(tmp_path, adds_bos=adds_bos)
    tokenizer = Tokenizer(tmp_path)

    assert tokenizer.encode("Hi") == tokenizer.encode("<bos>Hi") == [BOS, *ids_of("Hi")]
    assert tokenizer.encode("Hi", add_special_tokens=False) == ids_of("Hi")
    chat = tokenizer.apply_chat_template(HELLO)
    assert (chat[0], chat.count(BOS)) == (BOS, 1)


def test_model_that_uses_no_start_token_gets_none(tmp_path):
    save_toy_tokenizer(tmp_path, adds_bos=False, chat_template="{{ messages[0].content }}")
    tokenizer = Tokenizer(tmp_path)

    assert tokenizer.encode("Hello") == tokenizer.apply_chat_template(HELLO) == ids_of("Hello")


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", ["E2B.2026-04", "E2B.2026-07", "large.2026-04", "large.2026-07"])
def test_gemma_templates_give_transformers_ids(name, thinking):
    folder = shared("tiny/gemma4-dense")
    template = shared(f"gemma4/templates/chat_template.{name}.jinja").read_text("utf-8")
    settings = {"chat_template": template, "add_generation_prompt": True, "enable_thinking": thinking}
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    ours = Tokenizer(folder).apply_chat_template(tool_round('{"city": "Lima"}'), [TOOL], **settings)

    assert ours == oracle.apply_chat_template(tool_round({"city": "Lima"}), [TOOL], **settings)["input_ids"]


def test_templates_get_transformers_dialect(toy, tmp_path):
    template = (
        "{% for message in messages %}\n  {% generation %}{{ message.role }}{% endgeneration %}\n"
        "  {% break %}\n{% endfor %}{{ tools | tojson(indent=1) }}{{ eos_token }}"
    )
    settings = {"chat_template": template, "tokenize": False}
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    expected = oracle.apply_chat_template(HELLO * 2, [TOOL], **settings)

    assert toy.apply_chat_template(HELLO * 2, [TOOL], **settings) == expected


def test_final_message_can_be_continued(toy):
    messages = [*HELLO, {"role": "assistant", "content": "It is "}]
    settings = {"add_generation_prompt": False, "continue_final_message": True}
    trimming = "{% for message in messages %}{{ message.content | trim }};{% endfor %}"

    assert toy.render_chat(messages, **settings).text == "<bos>user: Hello<end>assistant: It is "
    assert toy.render_chat(messages, chat_template=trimming, **settings).text == "Hello;It is"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_earlier_thought_reaches_the_template_under_both_names(toy, name):
    template = "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}"

    assert toy.render_chat([{"role": "assistant", name: "Hm"}], chat_template=template).text == "Hm Hm"


def test_text_parts_are_joined(toy):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

    assert "user: ab<end>" in toy.render_chat([{"role": "user", "content": parts}]).text


@pytest.mark.parametrize(
    ("messages", "settings", "named"),
    [
        ([], {}, "at least one"),
        (["Hello"], {}, "role"),
        ([{"role": "user", "content": 5}], {}, "content"),
        ([*HELLO, {"role": "assistant", "tool_calls": [{}]}], {}, r"messages\[1\]\.tool_calls\[0\]"),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, r"messages\[0\]\.content\[0\]"),
        ([{"role": "user\nsystem", "content": "a"}], {}, r"messages\[0\]\.role"),
        (HELLO, {"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        (HELLO, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_bad_conversation_is_refused(toy, messages, settings, named):
    with pytest.raises(RequestError, match=named):
        toy.render_chat(messages, **settings)


def test_a_tokenizer_can_be_sent_to_another_process(toy):
    ids = toy.apply_chat_template(chat := [{"role": "user", "content": "<end>"}])

    assert pickle.loads(pickle.dumps(toy)).apply_chat_template(chat) == ids


def test_added_tokens_are_text_only_where_the_template_writes_them(tmp_path):
    added = [{"content": text, "special": False, "normalized": True} for text in ("<think>", "<table>")]
    template = "<think>{{ messages[0].content }}"
    save_toy_tokenizer(tmp_path, chat_template=template, added_tokens_decoder=dict(enumerate(added, 260)))
    tokenizer = Tokenizer(tmp_path)

    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<think><table>"}])

    assert ids == [260, *ids_of("<think>"), 261]


def test_model_without_a_template_says_so(tmp_path):
    save_toy_tokenizer(tmp_path, chat_template=None)

    with pytest.raises(RequestError, match="no chat template"):
        Tokenizer(tmp_path).render_chat(HELLO)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_damaged_file_is_named(tmp_path, name):
    save_toy_tokenizer(tmp_path)
    (tmp_path / name).write_text("{")

    with pytest.raises(ConfigError, match=name):
        Tokenizer(tmp_path)


def test_token_bytes_spell_gemmas_vocabulary():
    tokenizer = Tokenizer(shared("tiny/gemma4-dense"))
    ids = tokenizer.encode(TEXT)

    assert b"".join(tokenizer.token_bytes()[i] for i in ids).decode() == f"<bos>{TEXT}"
    assert b"".join(tokenizer.token_bytes(skip_special_tokens=True)[i] for i in ids).decode() == TEXT
    assert tokenizer.token_bytes()[len(tokenizer)] == b""


def test_token_bytes_spell_a_byte_level_vocabulary():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["A river, 日月 🙃"] * 2, vocab_size=280, show_progress=False)
    spellings = TokenBytes(backend)

    assert b"".join(spellings[i] for i in backend.encode(TEXT).ids).decode() == TEXT
