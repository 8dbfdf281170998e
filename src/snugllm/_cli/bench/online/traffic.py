"""Sends the requests at their rate, and writes the report."""

import asyncio
import json
import logging
import os
import random
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import accumulate
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from tqdm.auto import tqdm

from snugllm._cli.bench.online.connection import RefusedError, Remote
from snugllm._cli.bench.online.datasets import Sample, samples
from snugllm._cli.bench.online.load import Load
from snugllm._cli.bench.online.timing import Timing, details, summary, timed
from snugllm._config import hub
from snugllm._errors import ConfigError
from snugllm._frontend.text.tokenizer import Tokenizer
from snugllm._server.lifecycle import allow_many_connections

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_PATIENCE_S = 30.0  # for a reply that needs no model


def measure(load: Load) -> dict[str, Any]:
    allow_many_connections()
    if load.save_result or load.append_result:
        _make_folder(Path(load.result_dir, load.result_filename or "report").parent)
    report = asyncio.run(_measure(load))
    if load.save_result or load.append_result:
        _save(load, report)
    return report


async def _measure(load: Load) -> dict[str, Any]:
    key = os.environ.get("OPENAI_API_KEY") or os.environ.get("VLLM_API_KEY")
    headers = ({"Authorization": f"Bearer {key.strip()}"} if key else {}) | load.pairs("header")
    remote = Remote(load.url, headers, load.insecure)
    name, model = await _model_names(load, remote)
    tokenizer = Tokenizer(hub.fetch(load.tokenizer or model, what="tokenizer"))
    draws = random.Random(load.seed)
    # The warm-up has prompts of its own, or it would leave timed ones in the prefix cache.
    drawn = samples(load, tokenizer, load.num_prompts + load.num_warmups, draws)
    work, warm_up = drawn[: load.num_prompts], drawn[load.num_prompts :]
    names = load.lora_modules or [name]
    await _send(load, remote, warm_up, names, [0.0] * len(warm_up), draws)

    before, start = await _draft_counts(remote), perf_counter()
    timings = await _send(load, remote, work, names, _send_times(load, len(work), draws), draws)
    seconds = perf_counter() - start
    _report_failures(timings)
    return {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        **dict.fromkeys(("endpoint_type", "backend"), load.backend),
        "label": load.label,
        "model_id": model,
        "tokenizer_id": load.tokenizer or model,
        "num_prompts": len(work),
        **load.pairs("metadata"),
        "request_rate": load.request_rate if load.request_rate < inf else "inf",
        "burstiness": load.burstiness if load.burstiness < inf else "inf",
        "max_concurrency": load.max_concurrency,
        **summary(load, timings, seconds),
        **_draft_figures(await _draft_counts(remote) - before),
        **(details(timings) if load.save_detailed else {}),
    }


async def _model_names(load: Load, remote: Remote) -> tuple[str, str]:
    """What requests call the model, and its folder or hub name. It also waits for the server."""
    deadline = perf_counter() + load.ready_check_timeout_sec
    while True:
        try:
            listing = await asyncio.wait_for(remote.get("/v1/models"), _PATIENCE_S)
            break
        except OSError as error:
            if isinstance(error, RefusedError) and load.model and perf_counter() >= deadline:
                return load.served_model_name or load.model, load.model  # a gateway may list nothing
            if perf_counter() >= deadline:
                raise ConfigError(
                    f"Cannot list the models of {load.url}: {str(error) or 'no answer'}. "
                    "Start the server, and check its address and OPENAI_API_KEY."
                ) from None
            await asyncio.sleep(_RETRY_S)
    if load.model:
        return load.served_model_name or load.model, load.model
    with suppress(ValueError, LookupError, TypeError):
        card = json.loads(listing)["data"][0]
        return load.served_model_name or card["id"], card.get("root") or card["id"]
    raise ConfigError(f"{load.url} lists no model. Give --model.")


def _send_times(load: Load, count: int, draws: random.Random) -> list[float]:
    """Gaps from a gamma distribution, scaled so that the run as a whole has exactly the rate asked for."""
    shape = load.burstiness
    times = list(accumulate(draws.gammavariate(shape, 1) if shape < inf else 1 for _ in range(count)))
    return [time / (times[-1] or 1) * count / load.request_rate for time in times]


async def _send(
    load: Load,
    remote: Remote,
    work: Sequence[Sample],
    names: Sequence[str],
    times: Sequence[float],
    draws: random.Random,
) -> list[Timing]:
    room = asyncio.Semaphore(load.max_concurrency or len(work))
    fields, start = load.fields, perf_counter()

    async def send(sample: Sample, name: str, time: float) -> Timing:
        chat = {"messages": [{"role": "user", "content": sample.prompt}]}
        body = {"model": name, "max_tokens": sample.output_len}
        body |= (chat if load.is_chat else {"prompt": sample.prompt}) | fields
        await asyncio.sleep(start + time - perf_counter())
        async with room:
            timing = await timed(remote, load.route, body, sample.prompt_len)
        bar.update()
        return timing

    with tqdm(total=len(work), unit="request", disable=load.disable_tqdm or not work) as bar:
        return await asyncio.gather(*map(send, work, draws.choices(names, k=len(work)), times))


def _report_failures(timings: Sequence[Timing]) -> None:
    errors = Counter(timing.error for timing in timings if timing.error)
    if errors.total() == len(timings):
        raise ConfigError(f"Every request failed. {errors.most_common(1)[0][0]}")
    for error, count in errors.most_common(3):
        logger.warning("%d requests failed, and are left out of the figures. %s", count, error)


async def _draft_counts(remote: Remote) -> Counter[str]:
    """The server's totals of speculative decoding, if it has any."""
    counts: Counter[str] = Counter()
    with suppress(OSError, ValueError):
        text = (await asyncio.wait_for(remote.get("/metrics"), _PATIENCE_S)).decode()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name.startswith("vllm:spec_decode_num_") and sample.name.endswith("_total"):
                    counts[family.name.removeprefix("vllm:spec_decode_num_")] += int(sample.value)
    return counts


def _draft_figures(counts: Counter[str]) -> dict[str, float]:
    if not (counts["drafts"] and counts["draft_tokens"]):
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * counts["accepted_tokens"] / counts["draft_tokens"],
        "spec_decode_acceptance_length": 1 + counts["accepted_tokens"] / counts["drafts"],
        "spec_decode_num_drafts": counts["drafts"],
        "spec_decode_draft_tokens": counts["draft_tokens"],
        "spec_decode_accepted_tokens": counts["accepted_tokens"],
    }


def _make_folder(folder: Path) -> None:
    """Before the run, whose figures would otherwise be lost."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"Cannot write in {str(folder)!r}. Give --result-dir another folder.")


def _save(load: Load, report: dict[str, Any]) -> None:
    limit = f"-concurrency{load.max_concurrency}" if load.max_concurrency else ""
    label = (load.label or load.backend).replace("/", "-")
    usual = f"{label}-{load.request_rate}qps{limit}-{Path(report['model_id']).name}-{report['date']}.json"
    path = Path(load.result_dir, load.result_filename or usual)
    try:
        with path.open("a" if load.append_result else "w") as file:
            file.write(json.dumps(report) + "\n")
    except OSError as error:
        logger.error("Cannot write %s: %s. The figures follow.", path, error.strerror)
