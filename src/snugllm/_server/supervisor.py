"""Keeps the replicas going. One that dies is started again while another serves."""

import asyncio
import logging

from snugllm._server.engine_messages import WIRE, Ready
from snugllm._server.engine_process import EngineProcesses
from snugllm._server.metrics import Metrics
from snugllm._server.replica import Replica

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, processes: EngineProcesses, readies: list[Ready], model_name: str) -> None:
        self.replicas: list[Replica] = []
        self._processes, self._readies, self._model_name = processes, readies, model_name

    async def connect(self) -> None:
        for index, (child, ready) in enumerate(zip(self._processes.children, self._readies, strict=True)):
            streams = await asyncio.open_connection(sock=child.connection)
            metrics = Metrics(self._model_name, ready.cache_config, ready.stats, index)
            self.replicas.append(Replica(*streams, metrics))

    async def run(self) -> None:
        """Relays their outputs. Returns when none is left."""
        keepers = {asyncio.create_task(self._keep(index)) for index in range(len(self.replicas))}
        while self._any_alive():
            done, keepers = await asyncio.wait(keepers, return_when=asyncio.FIRST_COMPLETED)
            for keeper in done:
                keeper.result()
        for keeper in keepers:
            keeper.cancel()

    def _any_alive(self) -> bool:
        return any(replica.is_alive for replica in self.replicas)

    async def _keep(self, index: int) -> None:
        while True:
            cause = await self.replicas[index].relay() or self._processes.children[index].cause_of_death()
            if not self._any_alive():
                logger.error("The engine stopped, so the server stops too. %s", cause)
                return
            logger.error("Engine %d stopped. The others serve while it starts again. %s", index, cause)
            if failure := await self._restart(index):
                logger.error("Engine %d did not start again, and stays out. %s", index, failure)
                self._processes.children[index].process.kill()
                return
            logger.info("Engine %d serves again.", index)

    async def _restart(self, index: int) -> str | None:
        """Returns why it failed, if it did."""
        child = await asyncio.to_thread(self._processes.restart, index)  # a GPU's process is slow to end
        reader, writer = await asyncio.open_connection(sock=child.connection)
        writer.write(WIRE.pack(self._processes.grammars))
        try:
            message = await WIRE.read(reader)
        except (EOFError, OSError):
            return child.cause_of_death()
        if not isinstance(message, Ready):
            return str(message.cause)
        if message.max_model_len < min(ready.max_model_len for ready in self._readies):
            return "Its cache no longer holds a request of max_model_len."
        self.replicas[index] = Replica(reader, writer, self.replicas[index].metrics)
        self.replicas[index].metrics.stats = message.stats
        return None
