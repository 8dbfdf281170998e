"""Starts and ends the engines' processes: one for each replica, on GPUs or cores of its own."""

import ctypes
import os

from snugllm._config.options import EngineOptions
from snugllm._engine.grammar.matcher import Vocabulary
from snugllm._engine.host_tier_size import check_replicas
from snugllm._errors import ConfigError
from snugllm._process import ChildProcess, usable_cores
from snugllm._server.engine_messages import WIRE, Grammars, Ready, Start
from snugllm._server.options import ServerOptions
from snugllm._wire import Failed


class EngineProcesses:
    """They start loading the model when this is made."""

    def __init__(self, options: EngineOptions, server: ServerOptions) -> None:
        self._options, self._keys = options, server.api_key
        self._environments = replica_environments(options, server.data_parallel_size)
        self.grammars = Grammars(None)
        self.children = [self._start(index) for index in range(server.data_parallel_size)]

    def wait_until_ready(self, vocabulary: Vocabulary | None) -> list[Ready]:
        grammars = Grammars(vocabulary)
        if len(self.children) > 1:  # for a restart
            self.grammars = grammars
        for child in self.children:
            child.send(grammars)
        return list(map(_wait_until_ready, self.children))

    def restart(self, index: int) -> ChildProcess:
        """The new process has yet to be sent `grammars`."""
        self.children[index].close()
        self.children[index] = self._start(index)
        return self.children[index]

    def close(self) -> None:
        for child in self.children:
            child.close()

    def _start(self, index: int) -> ChildProcess:
        is_one_of_several = len(self._environments) > 1
        name = f"The process of engine {index}" if is_one_of_several else "The engine's process"
        child = ChildProcess("snugllm._server.engine_main", WIRE, name, self._environments[index])
        child.send(Start(self._options, self._keys, f"Engine {index}: " if is_one_of_several else ""))
        return child


def _wait_until_ready(child: ChildProcess) -> Ready:
    try:
        message: Ready | Failed = child.receive()
    except (EOFError, OSError):
        raise ConfigError(child.cause_of_death()) from None
    if isinstance(message, Failed):
        raise ConfigError(message.cause)
    return message


def replica_environments(options: EngineOptions, replicas: int) -> list[dict[str, str]]:
    if replicas == 1:
        return [dict(os.environ)]
    check_replicas(options, replicas)
    ranks = options.tensor_parallel_size
    shared = {"OMP_NUM_THREADS": str(max(usable_cores() // (replicas * ranks), 1)), **os.environ}
    gpus = [] if options.device == "cpu" else _visible_gpus()
    if not gpus:
        return [shared] * replicas
    if os.environ.get("SNUGLLM_SHARE_GPU") == "1" and options.kv_cache_memory_bytes:
        return [shared] * replicas
    if len(gpus) < replicas * ranks:
        raise ConfigError(
            f"{replicas} replicas need {replicas * ranks} GPUs, and there are {len(gpus)}. "
            "Lower --data-parallel-size, or give --device cpu."
        )
    owned = (gpus[first : first + ranks] for first in range(0, replicas * ranks, ranks))
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(own)} for own in owned]


def _visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. The driver is asked directly, since this process has no torch."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return named.split(",")[: count.value]
    return list(map(str, range(count.value)))
