"""Holds a conversation of two turns. The second finds the first in the prefix cache.

python examples/chat.py [MODEL]
"""

import sys

from snugllm import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model, kv_cache_dtype="int8_per_token_head")

messages = [{"role": "system", "content": "You teach geography. Answer in one short sentence."}]
for question in ("What is the capital of France?", "Which river runs through it?"):
    messages.append({"role": "user", "content": question})
    (reply,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
    messages.append({"role": "assistant", "content": reply.outputs[0].text})

    print(f"> {question}\n{reply.outputs[0].text}")
    print(f"({reply.num_cached_tokens} of {len(reply.prompt_token_ids)} prompt tokens were cached)")
