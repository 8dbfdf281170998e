"""Runs the CUDA C++ kernels on the CPU, by compiling them against device.h in place of their PTX headers."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from snugllm._ops.gpu import nvrtc
from snugllm._ops.gpu.tensor_map import TensorMap

HEADER = Path(__file__).with_name("device.h")
FLAGS = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fPIC"]


@functools.cache
def _folder_with_compiled_header():
    """The header takes as long to compile as a kernel does."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run(
        ["g++", *FLAGS, "-x", "c++-header", HEADER, "-o", f"{folder.name}/device.h.gch"], check=True
    )
    return folder


@functools.cache
def _build(source, name):
    for header in Path(nvrtc.__file__).parent.rglob("*.cuh"):
        source = source.replace(header.read_text(), "")
    entry = f'extern "C" int run(int b, int t, void** values) {{ return run_grid({name}, b, t, values); }}'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        text = '#include "device.h"\n' + re.sub(r"#pragma unroll.*", "", source) + entry
        flags = [
            *FLAGS,
            "-I",
            _folder_with_compiled_header().name,
            "-I",
            HEADER.parent,
            "-x",
            "c++",
            "-shared",
        ]
        subprocess.run(["g++", *flags, "-", "-o", library], input=text.encode(), check=True)
        return ctypes.CDLL(library)


class EmulatedKernel:
    """Stands in for `nvrtc.CudaKernel`."""

    def __init__(self, gpu, source, name, threads, shared_bytes, carveout=None):
        assert shared_bytes <= gpu.shared_memory
        self.source, self.name, self.threads = source, name, threads

    def __call__(self, blocks, *arguments, streamed=None):
        values = [
            (ctypes.c_int64 * len(a))(*a) if isinstance(a, TensorMap) else nvrtc.c_arguments([a])[0]
            for a in arguments
        ]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        assert _build(self.source, self.name).run(blocks, self.threads, pointers) == 0, (
            "the threads deadlocked"
        )
