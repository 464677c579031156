"""The gateway's one way to the ensemble. Every dialect comes to `Ask`s, and gets `Generation`s back."""

import asyncio
import contextlib
import dataclasses
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from bulkhead.async_client import AsyncClient
from bulkhead.wire import Generation, Prompt
from llm_python.contract.admission import check_room
from llm_python.contract.errors import InvalidRequestError, UnavailableError
from llm_python.contract.results import Health, Info

Item = TypeVar("Item")
Parts = AsyncGenerator[Generation, None]

TRACEPARENT = ContextVar("traceparent", default="")
"""The header of the request that is being served."""

ROOM_LEFT = {"default_max_tokens": 2**31}
_INFO_SECONDS = 2
_RETURN_SECONDS = 600
_BATCH_BYTES = 64 * 2**20
_LOSSES = 3  # without progress: the request itself may be what ends tritonserver


class Ask(NamedTuple):
    """The options are the ensemble's, except that `max_tokens` may be 0, and a `top_p` of 0 keeps one token."""

    prompt: Prompt
    options: Mapping[str, Any]


def best(answers: Sequence[Generation]) -> list[Generation]:
    """By their mean log probability, the highest first."""
    return sorted(answers, key=lambda answer: -sum(answer.log_probs) / max(len(answer.log_probs), 1))


class Upstream:
    def __init__(self, client: AsyncClient, health: Callable[[], Awaitable[Health]]) -> None:
        self.client, self.health = client, health
        self.cache_salt = ""
        self.names = {client.model}  # remembered, so that a model that is down is not taken for an unknown one
        self._info: asyncio.Task[Info] | None = None
        self._asked_at = 0.0

    async def info(self) -> Info:
        """Nearly fresh, and so also the sign that the server is there: a new request does not wait for its return."""
        task, stale = self._info, time.monotonic() > self._asked_at + _INFO_SECONDS
        if task is None or (task.done() and (task.exception() or stale)):
            task = self._info = asyncio.create_task(self.client.info())
            self._asked_at = time.monotonic()
        try:
            info = await asyncio.shield(task)
            self.names |= {info.name, info.model_id}
            return info
        except UnavailableError as error:
            health = await self.health()
            raise UnavailableError(f"the model's state is {health.state}: {health.cause or error}") from None

    async def generate(self, asks: Sequence[Ask]) -> list[list[Generation]]:
        """The answers to each."""
        answers: list[list[Generation]] = [[] for _ in asks]
        async with contextlib.aclosing(self._run(asks, stream=False)) as parts:
            async for number, answer in parts:
                answers[number].append(answer)
        return answers

    def stream(self, asks: Sequence[Ask]) -> AsyncGenerator[tuple[int, Generation], None]:
        """Increments, each with the number of its ask."""
        return self._run(asks, stream=True)

    async def _run(self, asks: Sequence[Ask], stream: bool) -> AsyncGenerator[tuple[int, Generation], None]:
        info = await self.info()
        if len(asks) > 1:
            _check_batch(asks, info)
        sources = []
        for prompt, given in asks:
            options = {"cache_salt": self.cache_salt, "traceparent": TRACEPARENT.get() or None, **given}
            options |= {"max_tokens": 1} if given.get("max_tokens") == 0 else {}
            options |= {"top_p": 1e-30} if given.get("top_p") == 0 else {}
            source = self._follow(prompt, options, stream)
            sources.append(_prompt_first(source) if given.get("prompt_logprobs") else source)
        async with contextlib.aclosing(_merged(sources)) as parts:
            async for number, part in parts:
                yield number, _without_output(part) if asks[number].options.get("max_tokens") == 0 else part

    async def _follow(self, prompt: Prompt, options: dict[str, Any], stream: bool, losses: int = 0) -> Parts:
        """One request's parts. If tritonserver is lost, each unfinished sequence goes on in a request of its own."""
        first, count = options.get("first_sequence", 0), options.get("num_return_sequences", 1)
        tokens: defaultdict[int, list[int]] = defaultdict(list)
        finished = set()
        try:
            async with contextlib.aclosing(self.client.request(prompt, options, stream)) as parts:
                async for part in parts:
                    options["seed"], losses = part.seed, 0
                    tokens[part.index] += part.token_ids
                    finished |= {part.index} if part.finish_reason else set()
                    yield dataclasses.replace(part, index=first + part.index) if first else part
            return
        except UnavailableError:
            if len(finished) < count and (losses + 1 == _LOSSES or not await self._returns()):
                raise
        rests = [options]
        if tokens:
            rests = [
                options
                | {"num_return_sequences": 1, "first_sequence": first + index}
                | {"resume_ids": [*options.get("resume_ids", ()), *tokens[index]]}
                | ({"prompt_logprobs": False} if index or tokens[index] else {})
                for index in range(count)
                if index not in finished
            ]
        async with contextlib.aclosing(_merged([self._follow(prompt, o, stream, losses + 1) for o in rests])) as rest:
            async for _, part in rest:
                yield part

    async def _returns(self) -> bool:
        deadline = time.monotonic() + _RETURN_SECONDS
        while time.monotonic() < deadline:
            if (state := (await self.health()).state) not in ("loading", "recovering"):
                return state == "ready"
            await asyncio.sleep(0.5)
        return False


def _check_batch(asks: Sequence[Ask], info: Info) -> None:
    """The ensemble sees each ask alone, so it cannot tell that they would never fit together."""
    check_room(0, sum(ask.options.get("num_return_sequences", 1) for ask in asks), info.limits)
    sizes = accumulate(len(msgspec.json.encode(ask.options)) for ask in asks)
    if any(size > _BATCH_BYTES for size in sizes):
        raise InvalidRequestError(
            f"the options and images, counted for each of {len(asks)} prompts, pass the limit of {_BATCH_BYTES} bytes; "
            "send fewer prompts at once"
        )


async def _prompt_first(source: Parts) -> Parts:
    """The prompt's scores come with sequence 0, which a sibling on another replica may overtake."""
    early: list[Generation] = []
    async with contextlib.aclosing(source) as parts:
        async for part in parts:
            if part.index == 0:
                yield part
                break
            early.append(part)
        for part in early:
            yield part
        async for part in parts:
            yield part


def _without_output(part: Generation) -> Generation:
    return dataclasses.replace(part, text="", tokens=[], num_output_tokens=0, finish_reason="length", stop_string=None)


async def _merged(sources: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[tuple[int, Item], None]:
    """Items as they come, each with the number of its source. An error in one source closes them all."""
    if len(sources) == 1:
        async with contextlib.aclosing(sources[0]) as only:
            async for item in only:
                yield 0, item
        return
    arrivals: asyncio.Queue[tuple[int, Item] | Exception | None] = asyncio.Queue()

    async def drain(number: int) -> None:
        try:
            async for item in sources[number]:
                arrivals.put_nowait((number, item))
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    tasks = []
    try:
        for number in range(len(sources)):
            tasks.append(asyncio.create_task(drain(number)))
            await asyncio.sleep(0)  # other streams go on between the encoding of one request and the next
        for _ in tasks:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
