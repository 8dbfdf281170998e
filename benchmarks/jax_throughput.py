"""Times the JAX runner on dummy weights, and fails if anything compiles after start-up.

python benchmarks/jax_throughput.py FOLDER_WITH_CONFIG_JSON [--kv-cache-dtype FORMAT]
"""

import argparse
import sys
import time
from pathlib import Path

import jax

from snugllm import LLM
from snugllm._cli.bench.engine import Stopwatch, Workload
from snugllm._config.model.reader import read_spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kv-cache-memory-bytes", type=int, default=4 * 2**30)
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=256)
    args = parser.parse_args()

    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **details: compilations.append(event) if "backend_compile" in event else None
    )
    started = time.perf_counter()
    llm = LLM(
        args.model,
        runtime="jax",
        load_format="dummy",
        skip_tokenizer_init=True,
        disable_log_stats=True,
        max_model_len=2048,
        max_num_seqs=args.requests,
        kv_cache_dtype=args.kv_cache_dtype,
        kv_cache_memory_bytes=args.kv_cache_memory_bytes,
    )
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, cache {args.kv_cache_dtype}")
    print(f"start-up: {time.perf_counter() - started:.1f} s, {len(compilations)} programs", flush=True)
    compilations.clear()

    watch = Stopwatch(llm, read_spec(args.model).vocab_size)
    for requests, input_len in (1, 128), (args.requests, 1024):
        work = Workload(requests, input_len, args.output_len, n=1, temperature=0)
        seconds = watch.seconds(work)
        print(
            f"{requests} x ({input_len} + {args.output_len}): {seconds:.2f} s, "
            f"{work.generated / seconds:,.0f} output tokens/s, "
            f"{(work.generated + requests * input_len) / seconds:,.0f} tokens/s in all",
            flush=True,
        )
    print(f"compiled after start-up: {len(compilations)}")
    sys.exit(bool(compilations))


if __name__ == "__main__":
    main()
