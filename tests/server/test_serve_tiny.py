"""A trained model gives the right answers through a real server, starting with its first request."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.server import CHAT, serving, streamed_text
from support.tiny import (
    DEVICES,
    LONGEST_ANSWER,
    MAX_MODEL_LEN,
    POOL_BYTES,
    tiny_cases,
    tiny_model,
    user_says,
)


@pytest.mark.parametrize("device", DEVICES)
def test_answers_every_case_whole_or_streamed(device, tmp_path):
    cases = tiny_cases()
    flags = (
        f"--device={device}",
        "--kv-cache-dtype=int8_per_token_head",
        f"--kv-cache-memory-bytes={POOL_BYTES}",
        f"--max-model-len={MAX_MODEL_LEN}",
        "--max-num-seqs=64",
        "--attention-backend=FLASHINFER",  # as launch scripts for vLLM force it
    )
    with serving(tmp_path / "log", tiny_model("gemma4-shared"), *flags) as server:

        def ask(number, case):
            body = {"messages": user_says(case["user"]), "temperature": 0, "max_tokens": LONGEST_ANSWER}
            if number % 2:
                return streamed_text(server.stream(CHAT, **body))
            return server.post(CHAT, **body)["choices"][0]["message"]["content"]

        assert server.http.get("/health").status_code == 200
        with ThreadPoolExecutor(len(cases)) as pool:
            answers = list(pool.map(ask, range(len(cases)), cases))

    assert answers == [case["answer"] for case in cases]
    assert server.log.read_text().count("FLASHINFER") == 1
