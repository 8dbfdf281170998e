"""Compiles the C files of this folder, where there is a compiler."""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

LANES = 8  # as in lanes.h

# With OpenMP, the kernels run on torch's own threads.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Werror=implicit-function-declaration")
_MOST_SECONDS = 30
_ARGUMENTS = {
    "decode": (c_void_p, c_void_p, c_void_p, c_int, c_int, c_void_p, c_int, c_float, c_void_p, c_int),
    "gated_product": (c_void_p, c_int64, c_int, c_float, c_float, c_void_p, c_int),
    "norm_and_turn": (
        c_void_p, c_int64, c_int64, c_int, c_int, c_void_p, c_float, c_void_p, c_int, c_int, c_void_p, c_int,
    ),
}  # fmt: skip


@cache
def native_library() -> ctypes.CDLL | None:
    """Each process builds its own, which takes under a second and suits the CPU that it runs on."""
    sources = sorted(map(str, Path(__file__).parent.glob("*.c")))
    try:
        compiler = shlex.split(os.environ.get("CC") or "gcc")
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/kernels.so"
            command = [*compiler, *_FLAGS, *sources, "-o", path, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=_MOST_SECONDS)
            library = ctypes.CDLL(path)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        complaint = (getattr(error, "stderr", None) or b"").decode(errors="replace") or str(error)
        logger.info(
            "The CPU's kernels could not be built (%s), so slower PyTorch ops serve. They need GCC 9 or "
            "later, as gcc or in CC, and a TMPDIR that allows execution.",
            " ".join(complaint.split())[:200],
        )
        return None
    for name, types in _ARGUMENTS.items():
        kernel = getattr(library, name)
        kernel.argtypes, kernel.restype = types, None
    return library
