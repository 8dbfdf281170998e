"""Decode speed with a JSON schema on every stream, as a share of plain greedy decoding.

    python benchmarks/grammars.py MODEL [--options JSON] [--streams 1 64 256]

Each schema is a long list of records, so the grammar holds to the last token, also on random weights.
"""

import argparse
import json
import random
import time

from snugllm import LLM, SamplingParams, StructuredOutputsParams

TOKENS = 128
STRINGS = {
    "free strings": {"type": "string"},
    "maxLength 12": {"type": "string", "maxLength": 12},
    "a pattern": {"type": "string", "pattern": "^[A-Za-z ,]{1,40}$"},
}


def records_of(string):
    fields = {"name": string, "age": {"type": "integer", "minimum": 0, "maximum": 99}}
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return StructuredOutputsParams(json={"type": "array", "items": record, "minItems": TOKENS})


def tokens_per_second(llm, streams, form, tokens=TOKENS):
    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(300, 1000), k=16)} for _ in range(streams)]
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, structured_outputs=form)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds


def warm_up(llm, streams):
    for form in (None, *map(records_of, STRINGS.values())):
        tokens_per_second(llm, streams, form, tokens=4)


def compare(llm, streams):
    greedy = tokens_per_second(llm, streams, None)
    shares = {name: tokens_per_second(llm, streams, records_of(s)) / greedy for name, s in STRINGS.items()}
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    print(f"{streams} streams: greedy {greedy:,.0f} tokens/s; {listed}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords for LLM, as JSON")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64, 256])
    args = parser.parse_args()
    llm = LLM(args.model, **args.options)
    for streams in args.streams:
        warm_up(llm, streams)
        compare(llm, streams)


if __name__ == "__main__":
    main()
