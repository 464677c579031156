"""Sends streaming requests to an OpenAI endpoint, and times what comes back."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import aiohttp

from bulkhead.bench.workloads import Body
from llm_python.contract.errors import UnavailableError

_SILENT_SECONDS = 600


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold text
    ended: float = 0
    prompt_tokens: int = 0
    tokens: int = 0
    error: str | None = None


class Endpoint:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
        self.model = model
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        """Asks for the model's name if there is none."""
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENT_SECONDS),
        )
        try:
            if self.model is None:
                async with self._session.get(f"{self.url}/models", raise_for_status=True) as response:
                    self.model = (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
            await self._session.close()
            raise UnavailableError(f"cannot list the models at {self.url}: {error}") from None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def time(self, body: Body) -> Timing:
        route = "chat/completions" if "messages" in body else "completions"
        body = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        timing = Timing(time.perf_counter())
        try:
            async with self._session.post(f"{self.url}/{route}", json=body) as response:
                if response.status != 200:
                    raise ValueError(f"status {response.status}: {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _note(timing, json.loads(line[5:]))
            if not timing.tokens:
                raise ValueError("the stream ended without a count of its tokens")
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, AttributeError) as error:
            timing.error = (str(error) or type(error).__name__)[:300]
        timing.ended = time.perf_counter()
        return timing

    async def at_concurrency(
        self, bodies: Sequence[Body], streams: int, done: Callable[[], object] = bool
    ) -> list[Timing]:
        """Each request that ends is followed by the next."""
        room = asyncio.Semaphore(streams)

        async def send(body: Body) -> Timing:
            async with room:
                timing = await self.time(body)
            done()
            return timing

        return await asyncio.gather(*map(send, bodies))

    async def at_rate(self, bodies: Sequence[Body], rate: float, done: Callable[[], None]) -> list[Timing]:
        """Requests arrive at random, that many a second on average, whether or not earlier ones have ended."""
        tasks, due = [], time.perf_counter()
        for body in bodies:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self.time(body)))
            tasks[-1].add_done_callback(lambda _: done())
            due += random.expovariate(rate)
        return await asyncio.gather(*tasks)


def _note(timing: Timing, event: Body) -> None:
    if event.get("error"):
        raise ValueError(json.dumps(event["error"]))
    for choice in event.get("choices") or ():
        if choice.get("text") or any(value for key, value in (choice.get("delta") or {}).items() if key != "role"):
            timing.arrivals.append(time.perf_counter())
    if usage := event.get("usage"):
        timing.prompt_tokens, timing.tokens = usage["prompt_tokens"], usage["completion_tokens"]
