"""vLLM's routes that load and unload LoRA adapters while the server runs."""

import asyncio
import logging

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from pydantic import Field

from snugllm._config.environment import UPDATING_VARIABLE
from snugllm._errors import ConfigError, NotFoundError, RequestError
from snugllm._frontend.adapters.peft import MissingAdapterError
from snugllm._server.fields import Body
from snugllm._server.served_models import ServedModels

logger = logging.getLogger(__name__)


class UnloadAdapterBody(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


def add_adapter_routes(app: FastAPI, models: ServedModels) -> None:
    if not models.may_change:
        return
    logger.warning("%s lets every client load adapters, from this host or the hub.", UPDATING_VARIABLE)
    one_at_a_time = asyncio.Lock()

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadAdapterBody) -> PlainTextResponse:
        """Serve an adapter. With load_inplace, it replaces one of the same name."""
        try:
            async with one_at_a_time:
                await asyncio.to_thread(models.load, body.lora_name, body.lora_path, body.load_inplace)
        except ConfigError as error:
            raise (NotFoundError if isinstance(error, MissingAdapterError) else RequestError)(
                str(error)
            ) from None
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadAdapterBody) -> PlainTextResponse:
        """Stop serving an adapter. Its open requests finish."""
        async with one_at_a_time:
            models.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
