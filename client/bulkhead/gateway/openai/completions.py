"""/v1/completions."""

import contextlib
import itertools
from collections.abc import AsyncGenerator
from typing import Any, Literal

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from bulkhead.gateway.dialect import (
    Batch,
    Current,
    EventStream,
    Exchange,
    Ids,
    answer,
    documented,
    is_batch,
    parse,
)
from bulkhead.gateway.openai import protocol
from bulkhead.gateway.openai.protocol import OPENAI, Chunks, Envelope, SamplingRequest
from bulkhead.gateway.upstream import Ask, best
from bulkhead.wire import Generation
from llm_python.contract.errors import InvalidRequestError
from llm_python.contract.options import Integer
from llm_python.contract.results import TokenDetail

router = APIRouter(tags=["OpenAI"])


class CompletionRequest(SamplingRequest):
    prompt: str | Batch[str] | Ids | Batch[Ids]
    echo: bool = False
    logprobs: Integer | None = None
    best_of: Integer | None = None
    suffix: Literal[""] = ""


class CompletionScores(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionScores | None
    finish_reason: str | None


class Completion(Envelope):
    choices: list[CompletionChoice]


class _Writer:
    """One choice, in one piece or in many. With `echo`, the first starts with the prompt."""

    def __init__(self, request: CompletionRequest, index: int, echo: str, prompt: list[TokenDetail]) -> None:
        self._request, self._index, self._echo, self._prompt = request, index, echo, prompt
        self._offset = 0

    def write(self, part: Generation) -> CompletionChoice:
        text, tokens = self._echo + part.text, self._prompt + part.tokens
        self._echo, self._prompt, scores = "", [], None
        if self._request.logprobs is not None:
            *offsets, self._offset = itertools.accumulate((len(token.text) for token in tokens), initial=self._offset)
            scores = CompletionScores(
                tokens=[token.text for token in tokens],
                token_logprobs=[token.log_prob for token in tokens],
                top_logprobs=[_alternatives(token) for token in tokens],
                text_offset=offsets,
            )
        return CompletionChoice(
            index=self._index, text=text, logprobs=scores, finish_reason=protocol.finish_reason(part)
        )


def _alternatives(token: TokenDetail) -> dict[str, float | None] | None:
    """The token itself is always among them. Of two that read alike, the likelier stays."""
    found: dict[str, float | None] = {}
    for other in (*token.top, token):
        found.setdefault(other.text, other.log_prob)
    return None if token.log_prob is None else found


@router.post("/v1/completions", **documented(Completion, OPENAI, body=CompletionRequest, event=Completion))
async def complete(exchange: Current) -> Response:
    request = parse(CompletionRequest, exchange.json())
    head = protocol.envelope(
        f"cmpl-{exchange.id}", "text_completion", await protocol.find_model(exchange, request.model)
    )
    asks = _asks(request)
    if request.stream:
        return EventStream(exchange, _events(exchange, request, asks, Chunks(head, request.stream_options)))
    results = await exchange.upstream.generate(asks)
    choices: list[CompletionChoice] = []
    for ask, answers in zip(asks, results, strict=True):
        echo = await _echo(exchange, request, ask)
        for whole in best(answers)[: request.n] if len(answers) > request.n else answers:
            choices.append(_Writer(request, len(choices), echo, answers[0].prompt_tokens).write(whole))
    return answer(Completion(**head, choices=choices) | {"usage": protocol.usage(results)})


def _asks(request: CompletionRequest) -> list[Ask]:
    count = request.n if request.best_of is None else request.best_of
    if request.best_of is not None and (not 1 <= request.n <= count or (request.stream and count > request.n)):
        raise InvalidRequestError(
            f"best_of is {count} and n is {request.n}: n runs up to it, and equals it in a stream"
        )
    scored = request.logprobs is not None
    options = {"temperature": 1, "default_max_tokens": 16} | request.sampling()
    options |= {
        "num_return_sequences": count,
        "return_log_probs": scored or count > request.n,
        "top_logprobs": request.logprobs,
        "prompt_logprobs": scored and request.echo,
    }
    given: Any = request.prompt
    batched = is_batch(given)
    return [Ask(prompt, options) for prompt in (given if batched else [given])]


async def _echo(exchange: Exchange, request: CompletionRequest, ask: Ask) -> str:
    if not request.echo:
        return ""
    return (
        ask.prompt if isinstance(ask.prompt, str) else await exchange.upstream.client.render(ask.prompt, max_tokens=1)
    )


async def _events(
    exchange: Exchange, request: CompletionRequest, asks: list[Ask], chunks: Chunks
) -> AsyncGenerator[list[Any], None]:
    writers: dict[int, _Writer] = {}
    prompts: dict[int, list[TokenDetail]] = {}
    async with contextlib.aclosing(exchange.upstream.stream(asks)) as parts:
        async for number, part in parts:
            index = number * request.n + part.index
            if index not in writers:
                prompt = prompts.setdefault(number, part.prompt_tokens)
                writers[index] = _Writer(request, index, await _echo(exchange, request, asks[number]), prompt)
            choice = writers[index].write(part)
            yield chunks.of(
                number, part, [choice] if choice["text"] or choice["logprobs"] or part.finish_reason else []
            )
    yield chunks.closing()
