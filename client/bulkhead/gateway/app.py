"""The gateway's routes."""

from collections.abc import Awaitable, Callable

import msgspec
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from llm_python.contract.results import Health


def create_app(health: Callable[[], Awaitable[Health]]) -> FastAPI:
    app = FastAPI(title="Bulkhead", docs_url=None, redoc_url=None)

    @app.get("/health")
    async def readiness() -> JSONResponse:
        """200 when a request sent now would be served."""
        found = await health()
        return JSONResponse(msgspec.to_builtins(found), 200 if found.state == "ready" else 503)

    @app.get("/health/live")
    async def liveness() -> JSONResponse:
        """200 while the server is working or can be expected to: during loading and recovery too."""
        found = await health()
        return JSONResponse(msgspec.to_builtins(found), 503 if found.state == "failed" else 200)

    return app
