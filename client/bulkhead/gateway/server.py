"""Runs the gateway under uvicorn: beside the launcher, or alone in front of any Triton."""

import socket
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
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"cannot listen on {address}:{port} ({error.strerror}); set {setting} to a free one") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def configure(app: FastAPI, **more: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS, **more
    )


async def serve_alone(settings: Settings, client: AsyncClient, metrics_url: str) -> None:
    """Until a signal, after which open requests may finish."""

    async def health() -> Health:
        try:
            return await client.health()
        except BulkheadError as error:
            return Health("recovering", client.model, str(error))

    screen = Screen()
    async with client:
        with listen(settings.hostname, settings.port, "port") as listener:
            screen.notice(f"serving {client.model} at {client.url} on http://{settings.hostname}:{settings.port}")
            app = create_app(settings, Upstream(client, health), metrics_url, screen.notice)
            await uvicorn.Server(configure(app)).serve([listener])
