"""The gateway: the dialects' routes, and those that belong to none."""

import asyncio
import urllib.request
from collections.abc import Callable
from importlib import metadata
from typing import Any, NotRequired

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from bulkhead.gateway import sglang, tgi
from bulkhead.gateway.dialect import Current, Exchange, HttpError, answer, documented, parse
from bulkhead.gateway.guard import OPEN_PATHS, Guard
from bulkhead.gateway.openai import chat, completions, protocol
from bulkhead.gateway.upstream import Upstream
from llm_python.contract.errors import UnavailableError, quote
from llm_python.contract.results import Health
from llm_python.contract.settings import Settings

_SGLANG_PATHS = ("/model_info", "/get_model_info", "/server_info", "/get_server_info", "/flush_cache")
_DIALECTS = {"/v1/": protocol.OPENAI, **dict.fromkeys(_SGLANG_PATHS, sglang.SGLANG), "/": tgi.TGI}
router = APIRouter()


class State(TypedDict):
    state: str
    model: NotRequired[str]
    cause: NotRequired[str]


@router.post(
    "/generate",
    tags=["TGI", "SGLang"],
    **documented(
        tgi.TgiAnswer | sglang.SglangAnswer | list[sglang.SglangAnswer],
        tgi.TGI,
        sglang.SGLANG,
        body=tgi.TgiRequest | sglang.SglangRequest,
        event=tgi.TgiEvent | sglang.SglangAnswer,
    ),
)
async def generate(exchange: Current) -> Response:
    """TGI's route if the body has `inputs`, and SGLang's if it has `text` or `input_ids`."""
    body = exchange.json()
    if not sglang.is_request(body):
        return await tgi.respond(exchange, parse(tgi.TgiRequest, body))
    exchange.dialect = sglang.SGLANG
    return await sglang.respond(exchange, parse(sglang.SglangRequest, body))


@router.get("/health", response_model=State, responses={503: {"model": State}})
async def readiness(exchange: Current) -> Response:
    """200 when a request sent now would be served."""
    found = await exchange.health()
    return _state(exchange, found, found.state == "ready")


@router.get("/health/live", response_model=State, responses={503: {"model": State}})
async def liveness(exchange: Current) -> Response:
    """200 while the server is working or can be expected to: during loading and recovery too."""
    found = await exchange.health()
    return _state(exchange, found, found.state != "failed")


def _state(exchange: Exchange, found: Health, good: bool) -> Response:
    return answer(found if exchange.trusted else State(state=found.state), 200 if good else 503)


def read_metrics(url: str) -> bytes:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as page:
            return bytes(page.read())
    except OSError as error:
        raise UnavailableError(f"there are no metrics at {url}: {error}") from None


class _Gateway(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Bodies and events are the routes' own work, so their definitions have to be moved to where FastAPI's are."""
        if self.openapi_schema:
            return self.openapi_schema
        page = super().openapi()
        page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in page["paths"].items():
            for operation in operations.values():
                parts = (operation.get("requestBody", {}), operation["responses"]["200"])
                for content in (content for part in parts for content in part.get("content", {}).values()):
                    page["components"]["schemas"] |= content["schema"].pop("$defs", {})
                if self.state.keyed and path not in OPEN_PATHS:
                    operation["security"] = [{"key": []}]
        return page


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {quote(request.scope['path'])}: {error.detail.lower()}; /docs lists the routes"
    raise HttpError(error.status_code, message, error.headers)


def create_app(settings: Settings, upstreams: list[Upstream], metrics_url: str, log: Callable[..., None]) -> FastAPI:
    app = _Gateway(
        title="Bulkhead",
        version=metadata.version("bulkhead"),
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_route},
    )
    app.state.keyed = bool(settings.api_key)
    for module in (chat, completions, protocol, tgi, sglang):
        app.include_router(module.router)
    app.include_router(router)

    entry = documented(None, tgi.TGI)
    entry["responses"][200] = {"content": {"text/plain": {"schema": {"type": "string"}}}}

    @app.get("/metrics", **entry)
    async def metrics() -> Response:
        """Triton's metrics, with Bulkhead's among them."""
        return PlainTextResponse(await asyncio.to_thread(read_metrics, metrics_url))

    app.add_middleware(Guard, settings, upstreams, _DIALECTS, log)
    if origins := settings.cors_allow_origin:
        anything = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=anything,
            allow_headers=anything,
            expose_headers=anything,
        )
    return app
