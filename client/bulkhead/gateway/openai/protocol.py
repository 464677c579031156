"""What completions and chats share: their sampling fields, usage, errors and the list of models."""

import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any, Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from bulkhead.gateway.dialect import (
    Body,
    Current,
    Dialect,
    Exchange,
    SamplingFields,
    Texts,
    UnknownModelError,
    answer,
    documented,
)
from bulkhead.wire import Generation
from llm_python.contract.errors import BulkheadError
from llm_python.contract.options import Integer
from llm_python.contract.results import Info

LABEL = "A label for the client's own use."
_ANY_MODEL = ("", "tgi", "default", "dummy")  # what the clients of TGI, SGLang and huggingface_hub send
_FINGERPRINT = f"bulkhead-{metadata.version('bulkhead')}"
_STARTED = int(time.time())


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class SamplingRequest(SamplingFields):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Integer | None = None
    min_tokens: Integer | None = None
    cache_salt: str | None = None
    watermark: bool | None = None
    choices: Texts | None = None
    user: str = Field("", description=LABEL)

    def sampling(self) -> dict[str, Any]:
        signed = self.seed is not None and -(2**63) <= self.seed < 0
        return self.options(OPENAI.names) | ({"seed": (self.seed or 0) + 2**64} if signed else {})


class OpenAiCause(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(TypedDict):
    error: OpenAiCause


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage]


class ModelCard(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: str
    data: list[ModelCard]


def _error(error: BulkheadError, status: int) -> OpenAiError:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = "model_not_found" if isinstance(error, UnknownModelError) else "invalid_api_key" if status == 401 else None
    return OpenAiError(error=OpenAiCause(message=str(error), type=kind, param=None, code=code))


OPENAI = Dialect(
    statuses={"validation": 400, "overloaded": 429, "unavailable": 503},
    error_type=OpenAiError,
    error_body=_error,
    names={"n": "num_return_sequences", "stop": "stop_words"},
    end_marker=b"data: [DONE]\n\n",
)
router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models", **documented(ModelList, OPENAI))
async def list_models(exchange: Current) -> Response:
    return answer(ModelList(object="list", data=list(map(_card, await exchange.served()))))


@router.get("/v1/models/{name:path}", **documented(ModelCard, OPENAI))
async def retrieve_model(exchange: Current, name: str) -> Response:
    return answer(_card(await find_model(exchange, name)))


def _card(info: Info) -> ModelCard:
    context = info.limits.max_total_tokens
    return ModelCard(id=info.name, object="model", created=_STARTED, owned_by="bulkhead", max_model_len=context)


async def find_model(exchange: Exchange, name: str) -> Info:
    if name not in _ANY_MODEL:
        await exchange.select(name)
    return await exchange.upstream.info()


def envelope(identifier: str, kind: str, info: Info) -> Envelope:
    return Envelope(
        id=identifier, object=kind, created=int(time.time()), model=info.name, system_fingerprint=_FINGERPRINT
    )


def finish_reason(part: Generation) -> str | None:
    return "stop" if part.finish_reason == "eos" else part.finish_reason


def usage(answers: Iterable[Sequence[Generation]]) -> Usage:
    """From the latest part of each answer, prompt by prompt. A prompt counts once."""
    prompt = completion = cached = 0
    for parts in answers:
        prompt += parts[0].num_input_tokens
        cached += min(part.cached_tokens for part in parts)
        completion += sum(part.num_output_tokens for part in parts)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        total_tokens=prompt + completion,
        prompt_tokens_details={"cached_tokens": cached},
    )


class Chunks:
    """Makes a stream's chunks, and counts what its usage needs."""

    def __init__(self, head: Envelope, options: StreamOptions) -> None:
        self._head, self._options = head, options
        self._latest: dict[int, dict[int, Generation]] = {}

    def of(self, number: int, part: Generation, choices: Sequence[object]) -> list[Any]:
        self._latest.setdefault(number, {})[part.index] = part
        counts = {"usage": self._usage()} if self._options.continuous_usage_stats else {}
        return [{**self._head, "choices": [choice], **counts} for choice in choices]

    def closing(self) -> list[Any]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def _usage(self) -> Usage:
        return usage(list(parts.values()) for parts in self._latest.values())
