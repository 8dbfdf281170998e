"""Continues several prompts in one batch, with an int8 KV cache.

python examples/generate.py [MODEL]
"""

import sys

from snugllm import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, kv_cache_dtype="int8_per_token_head")

prompts = ["The capital of France is", "Continue: 7, 8, 9"]
for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24)):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
