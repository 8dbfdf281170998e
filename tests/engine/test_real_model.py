"""The one trained chat model that is small enough to download in a test."""

import huggingface_hub
import pytest
import torch
import transformers

from snugllm import LLM, SamplingParams
from snugllm._config import hub
from snugllm._errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "Explain recursion to a child."]
TOKENS = 24


def hub_answers():
    """Any status is an answer: only a hub that cannot be reached excuses the test."""
    try:
        huggingface_hub.model_info(MODEL, timeout=10)
    except Exception as error:
        return getattr(error, "response", None) is not None
    return True


def test_greedy_chat_equals_transformers():
    try:
        hub.fetch(MODEL, what="weights")
    except ConfigError as error:
        if hub_answers():
            raise
        pytest.skip(str(error))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    llm = LLM(MODEL, device="cpu", dtype="float32", max_num_batched_tokens=32)
    replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=TOKENS), use_tqdm=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat, reply in zip(chats, replies, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0].tolist()
        assert [*reply.prompt_token_ids, *reply.outputs[0].token_ids] == expected
    assert "Paris" in replies[0].outputs[0].text
