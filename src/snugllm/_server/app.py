"""The web application: its guards, each protocol's routes, and the routes that watch over it."""

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp

from snugllm._frontend.input_processor import InputProcessor
from snugllm._frontend.prompts import Prompts
from snugllm._server.access_log import AccessLog
from snugllm._server.anthropic.messages_routes import add_messages_routes
from snugllm._server.bodies import BoundedRoute, ClaimMemory
from snugllm._server.engine_client import EngineClient
from snugllm._server.errors import add_error_handlers
from snugllm._server.guards import RefuseOtherSites, RequireKey, UnderRootPath
from snugllm._server.metrics import render
from snugllm._server.openai.adapter_routes import add_adapter_routes
from snugllm._server.openai.responses_routes import add_responses_routes
from snugllm._server.openai.routes import OpenAIRoutes
from snugllm._server.options import ServerOptions
from snugllm._server.responder import Responder
from snugllm._server.served_models import ServedModels
from snugllm._version import __version__


def build_app(
    engine: EngineClient, processor: InputProcessor, options: ServerOptions, models: ServedModels
) -> ASGIApp:
    openapi_url = None if options.disable_fastapi_docs else "/openapi.json"
    app = FastAPI(title="snugllm", version=__version__, openapi_url=openapi_url, redoc_url=None)
    app.router.route_class = BoundedRoute
    add_error_handlers(app)
    responder = Responder(engine, Prompts(processor, options), models, options.sse_keep_alive_interval)
    OpenAIRoutes(responder, options.enable_force_include_usage).add_to(app)
    add_responses_routes(app, responder)
    add_messages_routes(app, responder)
    add_adapter_routes(app, models)
    _add_status_routes(app, engine)
    return _guarded(app, options)


def _guarded(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """From the inside out. Every route, present or future, is behind all of these."""
    app = ClaimMemory(app)
    if options.api_key:
        app = RequireKey(app, options.api_key)
    if options.allowed_origins:  # outside the key, since a browser's preflight carries none
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )
    if not options.api_key:
        app = RefuseOtherSites(app, options.allowed_origins)
    if not options.disable_uvicorn_access_log and options.uvicorn_log_level in ("trace", "debug", "info"):
        app = AccessLog(app, {path.strip() for path in options.disable_access_log_for_endpoints.split(",")})
    return UnderRootPath(app, options.root_path) if options.root_path else app


def _add_status_routes(app: FastAPI, engine: EngineClient) -> None:
    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping")
    @app.api_route("/ping", methods=["HEAD", "POST"], include_in_schema=False)
    async def health() -> Response:
        """200 while the engine runs."""
        engine.check_alive()
        return Response()

    @app.get("/version")
    async def version() -> dict[str, str]:
        """The release of snugllm."""
        return {"version": __version__}

    @app.get("/metrics")
    async def metrics() -> Response:
        """Load, cache use and latencies for Prometheus, under vLLM's names."""
        return Response(
            render([replica.metrics for replica in engine.replicas]), media_type=CONTENT_TYPE_LATEST
        )
