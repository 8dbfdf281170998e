"""The two tiny trained Gemma 4 models, and the chats that they are known to answer."""

import json

import pytest

from support.paths import shared

MODELS = ("gemma4-dense", "gemma4-shared")
DEVICES = ("cpu", pytest.param("cuda", marks=pytest.mark.gpu))
LONGEST_ANSWER = 64  # tokens
MAX_MODEL_LEN = 4096
POOL_BYTES = 256 * 2**20


def tiny_model(name=MODELS[0]):
    return str(shared(f"tiny/{name}"))


def tiny_cases():
    return [json.loads(line) for line in shared("tiny/cases.jsonl").read_text("utf-8").splitlines()]


def user_says(text):
    return [{"role": "user", "content": text}]
