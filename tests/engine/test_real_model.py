"""A trained model from the hub answers as it does in transformers."""

import torch
import transformers
from support.real_model import real_model

from snugllm import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "Explain recursion to a child."]
TOKENS = 24


def test_greedy_chat_equals_transformers():
    model = real_model()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    llm = LLM(model, device="cpu", dtype="float32", max_num_batched_tokens=32)
    replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=TOKENS), use_tqdm=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for chat, reply in zip(chats, replies, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0].tolist()
        assert [*reply.prompt_token_ids, *reply.outputs[0].token_ids] == expected
    assert "Paris" in replies[0].outputs[0].text
