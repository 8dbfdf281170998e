"""Tries a stranger's grammar in a process of its own.

A grammar within every limit of size can still overflow the compiler's stack, or keep it busy for minutes.
"""

import subprocess
import sys
from functools import lru_cache

from snugllm._errors import RequestError
from snugllm._grammar.guide import describe_failure

SECONDS = 10

# Its stack is smaller than that of any thread which will use the grammar.
_PROGRAM = f"""
import resource, signal, sys, threading
from llguidance import LLMatcher

signal.alarm({SECONDS})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
threading.stack_size(2**20)
source = sys.stdin.read()
threading.Thread(target=lambda: sys.stdout.buffer.write(LLMatcher.validate_grammar(source).encode())).start()
"""


@lru_cache(maxsize=64)
def try_grammar(source: str) -> None:
    """Raise RequestError unless the grammar compiles, in good time."""
    result = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM],
        input=source.encode(),
        capture_output=True,
        start_new_session=True,  # Ctrl-C is for the server, which lets open requests finish
    )
    if result.returncode < 0:
        cause = f"it is nested too deeply, or does not compile in {SECONDS} seconds. Simplify it"
        raise RequestError(describe_failure(cause))
    result.check_returncode()
    if result.stdout:
        raise RequestError(describe_failure(result.stdout.decode()))
