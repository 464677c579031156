"""The client for asyncio. Each request has a gRPC stream of its own, so leaving one cancels just that request."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from typing import Any, Self, TypeVar

import grpc
import msgspec
from tritonclient.grpc import aio
from tritonclient.utils import InferenceServerException

from bulkhead import wire
from bulkhead.wire import Generation, Messages, Prompt
from llm_python.contract.errors import BulkheadError, InvalidRequestError, OverloadedError, UnavailableError
from llm_python.contract.results import PROBE_PARAMETER, Health, Info, Probe, Reading

Reply = TypeVar("Reply")

DEFAULT_URL = "127.0.0.1:8001"
DEFAULT_CONCURRENCY = 64

_CHANNEL = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.use_local_subchannel_pool": 1,  # or a new client would inherit another's failed connection
    "grpc.enable_http_proxy": 0,
}


class AsyncClient:
    """Options are those of the ensemble, as keywords. Errors are subclasses of `BulkheadError`."""

    def __init__(self, url: str = DEFAULT_URL, model: str = "ensemble") -> None:
        self.url, self.model = url, model
        self._connection: Any = None

    async def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """The whole answer, without the prompt."""
        return wire.whole([part async for part in self.request(prompt, options, stream=False)])

    async def chat(self, messages: Messages, **options: Any) -> Generation:
        """The assistant's next turn. To stream it, pass the messages to `stream`."""
        return await self.generate(messages, **options)

    def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Generation, None]:
        """The answer in increments. Closing the generator stops the server's work."""
        return self.request(prompt, options, stream=True)

    async def request(
        self, prompt: Prompt, options: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[Generation, None]:
        """Each sequence's increments, or its whole answer. The request is complete once each has finished."""
        checked, inputs = wire.encode_request(prompt, options, stream)
        unfinished = checked.num_return_sequences
        try:
            async with contextlib.aclosing(self._call(inputs)) as results:
                async for result in results:
                    for part in wire.decode_response(result):
                        unfinished -= part.finish_reason is not None
                        yield part
        except UnavailableError:
            if unfinished:
                raise
        if unfinished:
            raise self._cut_short()

    async def generate_batch(
        self, prompts: Iterable[Prompt], concurrency: int = DEFAULT_CONCURRENCY, **options: Any
    ) -> list[Generation | BulkheadError]:
        """Each prompt's answer or its error, in order."""
        results = dict(
            [done async for done in self.as_completed(((prompt, options) for prompt in prompts), concurrency)]
        )
        return [results[number] for number in range(len(results))]

    async def as_completed(
        self, requests: Iterable[tuple[Prompt, Mapping[str, Any]]], concurrency: int = DEFAULT_CONCURRENCY
    ) -> AsyncGenerator[tuple[int, Generation | BulkheadError], None]:
        """Each request's number and outcome, with at most `concurrency` in flight. "Overloaded" is waited out."""
        if concurrency < 1:
            raise ValueError(f"concurrency is {concurrency}: it should be at least 1")
        waiting = enumerate(requests)
        running: set[asyncio.Task[tuple[int, Generation | BulkheadError]]] = set()
        try:
            while True:
                while len(running) < concurrency and (request := next(waiting, None)):
                    running.add(asyncio.create_task(self._patiently(request[0], *request[1])))
                if not running:
                    return
                done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    yield task.result()
        finally:
            for task in running:
                task.cancel()

    async def health(self, timeout: float = 5) -> Health:
        """The workers' state, as told through all three steps. It is never refused for overload."""
        return await self._probe("health", Health, timeout)

    async def info(self, timeout: float = 30) -> Info:
        """The model that is served, and its limits."""
        return await self._probe("info", Info, timeout)

    async def render(self, prompt: Prompt, **options: Any) -> str:
        """The text that messages or token ids stand for."""
        return (await self._probe("render", Reading, None, prompt, options)).text

    async def tokenize(self, prompt: Prompt, **options: Any) -> Reading:
        """The prompt's tokens and their places. It may be longer than the model takes."""
        return await self._probe("tokenize", Reading, None, prompt, options)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
            self._connection = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _probe(
        self,
        probe: Probe,
        kind: type[Reply],
        timeout: float | None,
        prompt: Prompt = "",
        options: Mapping[str, Any] = {},
    ) -> Reply:
        _, inputs = wire.encode_request(prompt, options, stream=False)
        try:
            async with asyncio.timeout(timeout):
                results = [result async for result in self._call(inputs, {PROBE_PARAMETER: probe})]
        except TimeoutError:
            raise UnavailableError(f"the server at {self.url} did not answer in {timeout:g} s") from None
        if not results:
            raise self._cut_short()
        return msgspec.json.decode(results[0].as_numpy("details")[0], type=kind)

    async def _patiently(
        self, number: int, prompt: Prompt, options: Mapping[str, Any]
    ) -> tuple[int, Generation | BulkheadError]:
        pause, refused = 0.05, False
        while True:
            try:
                return number, wire.whole([part async for part in self.request(prompt, options, stream=False)])
            except OverloadedError:
                await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(2 * pause, 2)
            except wire.TritonError as error:
                if not await self._is_ready():
                    return number, error
                if refused:  # twice, by a server that works: it is this request, such as one too large for /dev/shm
                    return number, InvalidRequestError(str(error))
                refused = True
            except BulkheadError as error:
                return number, error

    async def _is_ready(self) -> bool:
        try:
            return (await self.health()).state == "ready"
        except BulkheadError:
            return False

    async def _call(self, inputs: list[Any], parameters: dict[str, Any] | None = None) -> AsyncGenerator[Any, None]:
        async def one_request() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": self.model, "inputs": inputs, "parameters": parameters}

        self._connection = self._connection or aio.InferenceServerClient(self.url, channel_args=list(_CHANNEL.items()))
        responses = self._connection.stream_infer(one_request())
        try:
            async for result, error in responses:
                if error:
                    raise wire.typed_error(error, self.url)
                yield result
        except (InferenceServerException, grpc.RpcError) as error:
            raise wire.typed_error(error, self.url) from None
        finally:
            responses.cancel()

    def _cut_short(self) -> UnavailableError:
        return UnavailableError(f"the server at {self.url} closed the stream before the answer ended")
