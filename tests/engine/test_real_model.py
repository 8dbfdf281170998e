"""A trained model from the hub answers as it does in transformers."""

import json

import torch
import transformers
from support.model_driver import ModelDriver
from support.real_model import real_model

from snugllm import LLM, SamplingParams
from snugllm._config import hub
from snugllm._ops.packed import PackedMatrix
from snugllm._ops.reference import ReferenceOps
from snugllm._ops.reference.packed import rounded_inputs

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


class RoundingOps(ReferenceOps):
    """Rounds the inputs of every quantized matrix, as a GPU does in a large step."""

    rounds = False

    def linear(self, x, weight, bias=None):
        if self.rounds and isinstance(weight, PackedMatrix):
            x = rounded_inputs(x, weight.code)
        return super().linear(x, weight, bias)


def test_fp8_inputs_cost_about_what_fp8_weights_do():
    """The weights' own rounding moves the predictions by a mean KL of 0.014."""
    folder = hub.fetch(real_model(), what="weights")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(json.__doc__).input_ids[:128]

    ops = RoundingOps()
    driver = ModelDriver(folder, slots=1, ops=ops, quantization="fp8")

    def log_probabilities(rounds):
        ops.rounds = rounds
        return torch.stack(list(driver.run([tokens], [[len(tokens)]]).values())).log_softmax(-1)

    exact, rounded = log_probabilities(False), log_probabilities(True)
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    assert 0 < divergence < 0.02
