"""The blocking client: `AsyncClient` on an event loop of its own. Any number of threads may share one."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Mapping
from typing import Any, Self, TypeVar

from bulkhead.async_client import DEFAULT_CONCURRENCY, DEFAULT_URL, AsyncClient
from bulkhead.wire import Generation, Messages, Prompt
from llm_python.contract.errors import BulkheadError
from llm_python.contract.results import Health

Result = TypeVar("Result")
_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()


def _background_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="bulkhead-client", daemon=True).start()
        return _loop


def _wait(work: Coroutine[Any, Any, Result]) -> Result:
    future = asyncio.run_coroutine_threadsafe(work, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, this stops the request


def _iterate(items: AsyncGenerator[Result, None]) -> Generator[Result, None, None]:
    """Once it is dropped, the loop closes `items`."""

    async def step() -> Result | None:
        return await anext(items, None)

    while (item := _wait(step())) is not None:
        yield item


class Client:
    """Has the methods of `AsyncClient`, which describes them."""

    def __init__(self, url: str = DEFAULT_URL, model: str = "ensemble") -> None:
        self._client = AsyncClient(url, model)

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        return _wait(self._client.generate(prompt, **options))

    def chat(self, messages: Messages, **options: Any) -> Generation:
        return _wait(self._client.chat(messages, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Generation, None, None]:
        return _iterate(self._client.stream(prompt, **options))

    def generate_batch(
        self, prompts: Iterable[Prompt], concurrency: int = DEFAULT_CONCURRENCY, **options: Any
    ) -> list[Generation | BulkheadError]:
        return _wait(self._client.generate_batch(prompts, concurrency, **options))

    def as_completed(
        self, requests: Iterable[tuple[Prompt, Mapping[str, Any]]], concurrency: int = DEFAULT_CONCURRENCY
    ) -> Generator[tuple[int, Generation | BulkheadError], None, None]:
        return _iterate(self._client.as_completed(requests, concurrency))

    def health(self, timeout: float = 5) -> Health:
        return _wait(self._client.health(timeout))

    def close(self) -> None:
        _wait(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
