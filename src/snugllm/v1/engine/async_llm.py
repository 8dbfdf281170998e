"""Streamed generation for asyncio: the engine on a thread of the caller's own process."""

import asyncio
import reprlib
import weakref
from collections.abc import AsyncGenerator, Iterable
from os import PathLike
from typing import Any, Self

from snugllm._errors import RequestError
from snugllm._frontend.engine_thread import EngineThread, Stream
from snugllm._frontend.local_model import LocalModel
from snugllm._frontend.output.request_output import LocalRequest, OutputReader
from snugllm.engine.arg_utils import AsyncEngineArgs
from snugllm.inputs import PromptType
from snugllm.lora.request import LoRARequest
from snugllm.outputs import RequestOutput
from snugllm.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["AsyncLLM"]


class AsyncLLM(LocalModel):
    """Takes the arguments of `LLM`. Requests join the running batch as they come, from any event loop."""

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        super().__init__(model, options)
        self._streams: dict[str, Stream] = {}
        self._thread = EngineThread(self._engine)
        self._stop = weakref.finalize(self, self._thread.stop)

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as the answer grows, in the way that `sampling_params.output_kind` says.

        A slow reader gets several steps in one output. To close or cancel the generator aborts the request.
        """
        if not isinstance(sampling_params, SamplingParams):
            raise RequestError(
                f"sampling_params must be a SamplingParams, not {reprlib.repr(sampling_params)}."
            )
        params, stream = sampling_params.clone(), Stream()
        if self._streams.setdefault(request_id, stream) is not stream:
            raise RequestError(
                f"The request {reprlib.repr(request_id)} is still open. Use another request_id."
            )

        def prepare() -> LocalRequest:
            request = self._prepare(prompt, params, self._adapters.find(lora_request))
            self._grammars.compile(request.choices)
            return request

        try:
            # Adapters, media and grammars may take seconds, which the other streams must not wait for.
            request = await asyncio.to_thread(prepare)
            reader = OutputReader(request._replace(request_id=request_id), params.output_kind)
            self._thread.add(stream, request.choices)
            while not await stream.changed():
                if (
                    params.output_kind is not RequestOutputKind.FINAL_ONLY
                    and (output := reader.read()).outputs
                ):
                    yield output
        finally:
            del self._streams[request_id]
            self._thread.abort(stream)
        yield reader.read()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each such stream ends, with the finish reason "abort". An id that is not open is ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if stream := self._streams.get(name):
                self._thread.abort(stream)

    async def reset_prefix_cache(self) -> bool:
        """Later requests find no cached prefix from before. Running ones carry on."""
        self._thread.call(self._engine.reset_prefix_cache)
        return True

    async def check_health(self) -> None:
        """Raises if the engine has failed, or has been shut down."""
        self._thread.check_alive()

    @property
    def errored(self) -> bool:
        return self._thread.error is not None

    def get_num_unfinished_requests(self) -> int:
        return len(self._streams)

    def shutdown(self) -> None:
        """Stops the engine. Open streams raise."""
        self._stop()
