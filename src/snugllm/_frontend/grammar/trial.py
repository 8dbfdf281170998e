"""Works on a stranger's grammar in a process of its own.

A grammar within every limit of size can still overflow the compiler's stack, or keep it busy for minutes.
Starting a process takes a hundred times as long as the usual grammar, so one that has done well is kept.
"""

import atexit
import json
import subprocess
import sys
from collections import deque
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Literal

from snugllm._engine.grammar.matcher import describe_failure
from snugllm._errors import GrammarError

SECONDS = 10
_MOST_IDLE_WORKERS = 2

# Answers each line [task, source] with a line [text, error], and ends with its input.
_WORKER = f"""
import json, resource, signal, sys, threading

signal.signal(signal.SIGTERM, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

def serve():
    for line in sys.stdin:
        signal.alarm({SECONDS})
        task, source = json.loads(line)
        try:
            if task == "convert":
                answer = [gbnf_to_lark(source), ""]
            else:
                answer = ["", LLMatcher.validate_grammar(source)]
        except BaseException as error:
            answer = ["", str(error) or type(error).__name__]
        signal.alarm(0)
        print(json.dumps(answer), flush=True)

threading.stack_size(2**20)  # smaller than that of any thread which will use the grammar
threading.Thread(target=serve).start()
"""

_idle_workers: list["subprocess.Popen[bytes]"] = []
_passed: deque[bytes] = deque(maxlen=1024)  # digests


def has_passed(source: str) -> bool:
    """Quick, so that a known grammar need not queue behind the trials of others."""
    return sha256(source.encode()).digest() in _passed


def try_grammar(source: str) -> None:
    """Raise GrammarError unless the grammar compiles, in good time."""
    if has_passed(source):
        return
    if error := _ask("validate", source)[1]:
        raise GrammarError(describe_failure(error))
    _passed.append(sha256(source.encode()).digest())


@lru_cache(maxsize=64)
def gbnf_to_lark(source: str) -> str:
    lark, error = _ask("convert", source)
    if error:
        forms = "Lark with a `start` rule nor GBNF with a `root` rule"
        raise GrammarError(describe_failure(f"it is neither {forms} ({error})"))
    return lark


def _ask(task: Literal["validate", "convert"], source: str) -> tuple[str, str]:
    worker, line = _take_worker(), b""
    assert worker.stdin and worker.stdout
    try:
        with suppress(BrokenPipeError):
            worker.stdin.write(f"{json.dumps([task, source])}\n".encode())
            worker.stdin.flush()
        line = worker.stdout.readline()
    finally:
        if line and len(_idle_workers) < _MOST_IDLE_WORKERS:
            _idle_workers.append(worker)
        else:
            _retire(worker)
    if not line:
        cause = f"it is nested too deeply, or does not compile in {SECONDS} seconds. Simplify it"
        raise GrammarError(describe_failure(cause))
    text, error = json.loads(line)
    return text, error


def _take_worker() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (worker := _idle_workers.pop()).poll() is not None:
            _retire(worker)
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the server, which lets open requests finish
    )


def _retire(worker: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), worker:  # which closes its pipes, and waits for it
        worker.kill()


@atexit.register
def _retire_idle_workers() -> None:
    while _idle_workers:
        _retire(_idle_workers.pop())
