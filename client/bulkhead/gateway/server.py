"""Runs the gateway under uvicorn: beside the launcher, or alone in front of any Triton."""

import contextlib
import socket
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from bulkhead.async_client import AsyncClient
from bulkhead.gateway.app import create_app
from bulkhead.gateway.upstream import Upstream
from bulkhead.screen import Screen
from llm_python.contract.errors import BulkheadError, SetupError
from llm_python.contract.results import Health
from llm_python.contract.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, or a request races its end


def listen(address: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, dualstack_ipv6=address == "::")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot listen on {address}:{port} ({error}); set {setting} to a free one") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def configure(app: FastAPI, **more: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS, **more
    )


async def _health(client: AsyncClient) -> Health:
    try:
        return await client.health()
    except BulkheadError as error:
        return Health("recovering", client.model, str(error))


async def serve_alone(settings: Settings, clients: list[AsyncClient], metrics_url: str) -> None:
    """Until a signal, after which open requests may finish."""
    screen, names = Screen(as_json=settings.json_output), ", ".join(client.model for client in clients)
    async with contextlib.AsyncExitStack() as opened:
        upstreams = [Upstream(await opened.enter_async_context(c), partial(_health, c)) for c in clients]
        listener = opened.enter_context(listen(settings.hostname, settings.port, "port"))
        screen.notice(f"serving {names} at {clients[0].url} on http://{settings.hostname}:{settings.port}")
        await uvicorn.Server(configure(create_app(settings, upstreams, metrics_url, screen.notice))).serve([listener])
