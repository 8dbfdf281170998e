"""The files that `snugllm check` reads, and the quiz that it makes of them."""

import json

import pytest
from support.toy import BOS, ids_of, save_toy_tokenizer

from snugllm._cli.check.recall import DEPTHS, make_quiz
from snugllm._cli.check.texts import read_documents, sequences_of
from snugllm._errors import ConfigError
from snugllm._frontend.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "héllo\u2028日本"}, {"role": "assistant", "content": "yes"}]
SHAREGPT = [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": "yes"}]


@pytest.fixture
def tokenizer(tmp_path):
    save_toy_tokenizer(tmp_path)
    return Tokenizer(tmp_path)


@pytest.fixture
def read(tmp_path, tokenizer):
    def sequences(data, name="text", window=512, total=4096):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return sequences_of(read_documents(tmp_path / name), tokenizer, window, total)

    return sequences


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_alike_however_they_were_saved(read, tokenizer, encoding, newline):
    records = {"messages": CHAT}, CHAT, {"conversations": SHAREGPT}, {"text": "plain"}
    lines = (newline * 2).join(json.dumps(record, ensure_ascii=False) for record in records)
    chat = tokenizer.apply_chat_template(CHAT)

    assert read(f"{newline}{lines}{newline} ".encode(encoding)) == [chat, chat, chat, [BOS, *ids_of("plain")]]
    assert read(f"one{newline}twö".encode(encoding)) == [[BOS, *ids_of("one\ntwö")]]


def test_a_json_file_may_hold_one_chat_or_many(read, tokenizer):
    chat = tokenizer.apply_chat_template(CHAT)
    assert read(json.dumps(CHAT, indent=2)) == [chat]
    assert read(json.dumps([{"messages": CHAT}] * 2, indent=2)) == [chat, chat]


def test_text_that_only_begins_like_json_is_text(read):
    assert read('{"a": 1}\nand so on') == [[BOS, *ids_of('{"a": 1}\nand so on')]]


def test_windows_each_start_afresh_and_stop_at_the_total(read):
    assert read("abcdefghijklm", window=5, total=13) == [[BOS, *ids_of(s)] for s in ("abcd", "efgh", "ij")]
    assert [len(s) for s in read(json.dumps(CHAT), window=5)] == [5]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b" \n\n", "a.txt", "holds no text"),
        (b"caf\xe9 au lait", "a.txt", "not text in UTF-8 or UTF-16"),
        ('{"text": "a"}\n\n{"text": ', "a.txt", "line 3 is not a JSON record"),
        ('{"prompt": "a"}', "a.jsonl", 'line 1 is not {"messages"'),
        ('{"text": "a"}\n{"messages": [7]}', "a.jsonl", "line 2: messages.0. must be an object with a role"),
        ('{"text": ""}', "a.jsonl", "too short"),
    ],
)
def test_bad_files_are_refused_with_the_place(read, data, name, message):
    with pytest.raises(ConfigError, match=message):
        read(data, name)


@pytest.mark.parametrize("has_template", [True, False])
def test_the_quiz_plants_facts_at_their_depths_and_marks_the_answers(tokenizer, has_template):
    if not has_template:
        tokenizer.chat_template = None
    quiz = make_quiz(tokenizer, [[BOS, *ids_of("some words. ")]], 4000)
    text = tokenizer.decode(quiz.token_ids)

    assert 3800 < len(quiz.token_ids) <= 4000
    for depth, answer in zip(DEPTHS, quiz.answers, strict=True):
        code = tokenizer.decode(quiz.token_ids[answer.start : answer.stop])
        assert len(code) == 5 and text.count(code) == 2
        assert answer.start > 3400
        assert text.index(code) / text.index("What is") == pytest.approx(depth, abs=0.03)
    assert make_quiz(tokenizer, [ids_of("some words")], 100) is None
