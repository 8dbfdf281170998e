"""Works on a stranger's grammar in a process of its own.

A grammar within every limit of size can still overflow the compiler's stack, or keep it busy for minutes.
"""

import subprocess
import sys
from collections import deque
from functools import lru_cache
from hashlib import sha256

from snugllm._engine.grammar.matcher import describe_failure
from snugllm._errors import GrammarError

SECONDS = 10

_CONFINEMENT = f"""
import resource, signal, sys

signal.alarm({SECONDS})
signal.signal(signal.SIGTERM, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
source, answer = sys.stdin.buffer.read().decode(), lambda text: sys.stdout.buffer.write(text.encode())
"""
# Its stack is smaller than that of any thread which will use the grammar.
_VALIDATE = """
import threading
from llguidance import LLMatcher

threading.stack_size(2**20)
threading.Thread(target=lambda: answer(LLMatcher.validate_grammar(source))).start()
"""
_NOT_GBNF = 3
_CONVERT = f"""
from llguidance.gbnf_to_lark import gbnf_to_lark

try:
    answer(gbnf_to_lark(source))
except Exception as error:
    answer(str(error))
    sys.exit({_NOT_GBNF})
"""

_passed: deque[bytes] = deque(maxlen=1024)  # digests


def has_passed(source: str) -> bool:
    """Quick, so that a known grammar need not queue behind the trials of others."""
    return sha256(source.encode()).digest() in _passed


def try_grammar(source: str) -> None:
    """Raise GrammarError unless the grammar compiles, in good time."""
    if has_passed(source):
        return
    result = _run(_VALIDATE, source)
    result.check_returncode()
    if result.stdout:
        raise GrammarError(describe_failure(result.stdout.decode()))
    _passed.append(sha256(source.encode()).digest())


@lru_cache(maxsize=64)
def gbnf_to_lark(source: str) -> str:
    result = _run(_CONVERT, source)
    if result.returncode == _NOT_GBNF:
        forms = "Lark with a `start` rule nor GBNF with a `root` rule"
        raise GrammarError(describe_failure(f"it is neither {forms} ({result.stdout.decode()})"))
    result.check_returncode()
    return result.stdout.decode()


def _run(program: str, source: str) -> "subprocess.CompletedProcess[bytes]":
    result = subprocess.run(
        [sys.executable, "-P", "-c", _CONFINEMENT + program],
        input=source.encode(),
        capture_output=True,
        start_new_session=True,  # Ctrl-C is for the server, which lets open requests finish
    )
    if result.returncode < 0:
        cause = f"it is nested too deeply, or does not compile in {SECONDS} seconds. Simplify it"
        raise GrammarError(describe_failure(cause))
    return result
