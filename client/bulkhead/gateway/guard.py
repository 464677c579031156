"""What every request passes: its id, the key, the limit on its size, the watch for its client leaving, and the log."""

import asyncio
import hmac
import re
import secrets
import time
import traceback
from collections.abc import Callable, Mapping

from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bulkhead.gateway.dialect import Dialect, Exchange, HttpError, answer
from bulkhead.gateway.upstream import TRACEPARENT, Upstream
from llm_python.contract.errors import BulkheadError
from llm_python.contract.settings import Settings

OPEN_PATHS = ("/health", "/health/live")  # a Kubernetes probe cannot take a header from a secret
_UNLOGGED_PATHS = (*OPEN_PATHS, "/metrics")
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        upstreams: list[Upstream],
        dialects: Mapping[str, Dialect],
        log: Callable[..., None],
    ) -> None:
        """A request's dialect is that of the first key with which its path starts."""
        self._app, self._settings, self._upstreams, self._dialects, self._log = app, settings, upstreams, dialects, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path, began = Headers(scope=scope), scope["path"], time.monotonic()
        given = headers.get("x-request-id", "")
        dialect = next((dialect for start, dialect in self._dialects.items() if path.startswith(start)), None)
        exchange = Exchange(
            given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12),
            self._upstreams,
            dialect or self._dialects["/"],
        )
        scope["state"] = {"exchange": exchange}
        status, ended = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, ended
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            else:
                ended = not message.get("more_body")
            await send(message)

        try:
            exchange.trusted = self._has_key(headers)
            self._admit(scope, headers, exchange.trusted)
            TRACEPARENT.set(headers.get("traceparent", "")[:128])
            if name := QueryParams(scope["query_string"]).get("model"):
                await exchange.select(name)
            if (body := await self._read(receive)) is not None:
                exchange.body = body
                await self._while_connected(scope, receive, send_with_id)
        except Exception as error:
            failure = error if isinstance(error, BulkheadError) else _unexpected(error)
            exchange.error = failure.kind if failure is error else str(failure)
            if not status:
                more = failure.headers if isinstance(failure, HttpError) else None
                await answer(*exchange.dialect.describe(failure), more)(scope, receive, send_with_id)
        if path not in _UNLOGGED_PATHS:
            route = path if "route" in scope and not scope.get("path_params") else "-"  # any other is the user's text
            outcome = f"{status or '-'} {exchange.error or ('' if ended else 'abandoned')}".strip()
            seconds = round(time.monotonic() - began, 2)
            line = f"{exchange.id} {route} {outcome} in {seconds:.2f} s"
            self._log(line, request_id=exchange.id, path=route, status=status, seconds=seconds)

    def _has_key(self, headers: Headers) -> bool:
        key = self._settings.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return not key or (scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), key.encode()))

    def _admit(self, scope: Scope, headers: Headers, trusted: bool) -> None:
        size, limit = int(headers.get("content-length", 0)), self._settings.payload_limit
        is_probe = scope["method"] == "GET" and scope["path"] in OPEN_PATHS
        if not trusted and (not is_probe or size or "transfer-encoding" in headers):
            message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
            raise HttpError(401, message, {"www-authenticate": "Bearer"})
        if size > limit:
            raise HttpError(413, f"the body is {size} bytes: the limit is {limit} (payload_limit)")
        # Any web page may post a form here. For JSON its browser asks first, and CORS is off.
        if size and "origin" in headers and not headers.get("content-type", "").startswith("application/json"):
            raise HttpError(415, "a request from a browser needs the header `Content-Type: application/json`")

    async def _read(self, receive: Receive) -> bytes | None:
        """None if the client left."""
        body, limit = bytearray(), self._settings.payload_limit
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise HttpError(413, f"the body is over the limit of {limit} bytes (payload_limit)")
            if not message.get("more_body"):
                return bytes(body)
        return None

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Once the body is read, all that is left to receive is the news that the client has gone."""
        work, departure = asyncio.ensure_future(self._app(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            departure.cancel()


def _unexpected(error: Exception) -> BulkheadError:
    where = traceback.extract_tb(error.__traceback__)[-1]  # not its message, which may quote the request
    return BulkheadError(f"the gateway failed with {type(error).__name__} in {where.name}, line {where.lineno}")
