"""What all dialects are made of: a body that is read, an answer or a stream that is written, and a shape for errors."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
import pydantic_core
from fastapi import Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictInt, TypeAdapter, ValidationError, model_validator
from starlette.types import Receive, Scope, Send

from bulkhead.gateway.upstream import Upstream
from llm_python.contract.errors import BulkheadError, InvalidRequestError, explain, quote
from llm_python.contract.limits import MAX_LISTED_TOKENS, MAX_ROWS
from llm_python.contract.options import Integer, Options, Real
from llm_python.contract.results import Health, Info

Entry = TypeVar("Entry")
Batch = Annotated[list[Entry], Field(min_length=1, max_length=MAX_ROWS, fail_fast=True)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
_OWN_MEANING = ("stream", "details", "grammar", "tools")
# Parsing holds the interpreter's lock, and so every stream. Its cost is in a body's values, and hardly in its bytes.
_MAX_SEPARATORS = 2**20


class HttpError(BulkheadError):
    """A refusal by the gateway itself, whose status is the same in every dialect."""

    kind = "validation"

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class UnknownModelError(HttpError):
    pass


@dataclass(frozen=True)
class Dialect:
    statuses: Mapping[str, int]  # by the kind of error
    error_type: Any
    error_body: Callable[[BulkheadError, int], object]
    names: Mapping[str, str]  # its names for the ensemble's options
    end_marker: bytes = b""
    refuses_in_stream: bool = False  # whether an error before the first event is an event too

    def describe(self, error: BulkheadError) -> tuple[object, int]:
        status = error.status if isinstance(error, HttpError) else self.statuses.get(error.kind, 500)
        return self.error_body(error.in_terms_of(self.names), status), status


class Body(BaseModel):
    """Holds a request to its dialect's names and types. The rules for the values are the ensemble's."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _few_members(cls, given: Any) -> Any:
        """pydantic would build an error for each bad member of an object, however many there are."""
        for name, value in chain([("an object", given)], given.items()) if isinstance(given, dict) else ():
            if isinstance(value, dict) and len(value) > MAX_LISTED_TOKENS:
                raise ValueError(f"{name[:80]} has {len(value)} members: the limit is {MAX_LISTED_TOKENS}")
        return given

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def options(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The fields that stand for one of the ensemble's options each."""
        given = {names.get(name, name): value for name, value in self if value is not None and name not in _OWN_MEANING}
        return {name: value for name, value in given.items() if name in Options.model_fields}


class SamplingFields(Body):
    """Those that OpenAI's dialect and SGLang's spell alike."""

    temperature: Real | None = None
    top_p: Real | None = None
    top_k: Integer | None = None
    min_p: Real | None = None
    repetition_penalty: Real | None = None
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    logit_bias: dict[str, Real] | None = None
    seed: Integer | None = None
    n: Integer = 1
    stop: str | Texts | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None


Parsed = TypeVar("Parsed", bound=Body)


@dataclass
class Exchange:
    """One request, and what the log will say of it."""

    id: str
    upstreams: list[Upstream]  # those that it may be for
    dialect: Dialect
    body: bytes = field(default=b"", repr=False)
    error: str = ""  # its kind
    trusted: bool = False  # it has the API key, or there is none

    @property
    def upstream(self) -> Upstream:
        return self.upstreams[0]

    async def served(self) -> list[Info]:
        """The models that answer. If none does, the first one's error."""
        outcomes = await asyncio.gather(*(upstream.info() for upstream in self.upstreams), return_exceptions=True)
        return [outcome for outcome in outcomes if isinstance(outcome, Info)] or [await self.upstream.info()]

    async def select(self, name: str) -> None:
        """Makes it a request for the model of that name."""
        served = [] if any(name in upstream.names for upstream in self.upstreams) else await self.served()
        self.upstreams = [upstream for upstream in self.upstreams if name in upstream.names] or self.upstreams
        if name not in self.upstream.names:
            names = ", ".join(repr(info.name) for info in served) if self.trusted else "no such model"
            raise UnknownModelError(404, f"model is {quote(name)}: this server has {names} (served_model_name)")

    async def health(self) -> Health:
        """That of the healthiest model."""
        states = await asyncio.gather(*(upstream.health() for upstream in self.upstreams))
        return min(states, key=lambda found: (found.state != "ready", found.state == "failed"))

    def json(self) -> dict[str, Any]:
        if (count := sum(map(self.body.count, b",:[{"))) > _MAX_SEPARATORS:
            message = f"the body has {count} commas, colons and opening brackets: the limit is {_MAX_SEPARATORS}"
            raise HttpError(413, f"{message}; send fewer prompts at once")
        try:
            value = pydantic_core.from_json(self.body)
        except ValueError as error:
            raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise InvalidRequestError(f"the body is {quote(value)}: it should be a JSON object")
        return value


def parse(model: type[Parsed], value: dict[str, Any]) -> Parsed:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, "field")) from None


def is_batch(prompt: object) -> bool:
    """A list of token ids is one prompt."""
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


async def _exchange(request: Request) -> Exchange:
    exchange: Exchange = request.state.exchange
    return exchange


Current = Annotated[Exchange, Depends(_exchange)]


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


class EventStream(Response):
    """Server-sent events, from lists that are each written at once. The status waits for the first list."""

    def __init__(self, exchange: Exchange, events: AsyncGenerator[list[Any], None]) -> None:
        super().__init__()
        self._exchange, self._events, self._begun = exchange, events, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, last = self._exchange.dialect, []
        try:
            async with contextlib.aclosing(self._events) as batches:
                async for events in batches:
                    await self._write(send, events)
        except BulkheadError as error:
            if not (self._begun or dialect.refuses_in_stream):
                raise
            self._exchange.error, last = error.kind, [dialect.describe(error)[0]]
        await self._write(send, last)
        await send({"type": "http.response.body", "body": dialect.end_marker})

    async def _write(self, send: Send, events: list[Any]) -> None:
        if not self._begun:
            headers = {
                b"content-type": b"text/event-stream",
                b"cache-control": b"no-cache",
                b"x-accel-buffering": b"no",
            }
            await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
            self._begun = True
        text = b"".join(b"data: %s\n\n" % msgspec.json.encode(event) for event in events)
        if not text.isascii():  # some clients split lines at these too
            for separator in "\x85\u2028\u2029":
                text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
        if text:
            await send({"type": "http.response.body", "body": text, "more_body": True})


def _schema(kind: Any) -> dict[str, Any]:
    return TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")


def documented(result: Any, *dialects: Dialect, body: Any = None, event: Any = None) -> dict[str, Any]:
    """A route's entry in the OpenAPI page, as arguments of its decorator."""
    statuses = {401, 404, 413, 415, 500}.union(*(dialect.statuses.values() for dialect in dialects))
    errors = reduce(operator.or_, (dialect.error_type for dialect in dialects))
    responses: dict[int, dict[str, Any]] = {status: {"model": errors} for status in sorted(statuses)}
    if event:
        data: dict[str, Any] = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": _schema(event | errors),
        }
        schema = {"type": "object", "required": ["data"], "$defs": data["contentSchema"].pop("$defs")}
        schema["properties"] = {"data": {"anyOf": [data, {"const": "[DONE]"}]}}
        responses[200] = {"content": {"text/event-stream": {"schema": schema}}}
    entry = {"response_model": result, "responses": responses}
    if body:
        schema = _schema(body)
        entry["openapi_extra"] = {
            "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
        }
    return entry
