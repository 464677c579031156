"""Ways to run a workload's requests all at once, on Bulkhead and on its peers. Each returns the tokens that came."""

import asyncio
import contextlib
import json
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from bulkhead import AsyncClient
from bulkhead.bench.load import Endpoint
from bulkhead.bench.workloads import Body
from llm_python.supervisor.machine import cores
from testbed.server import free_ports, http, wait_until

Contender = Callable[[list[Body]], Awaitable[int]]

_PEERS_TOP_K = {"top_k": 40}
"""Without it they sort the whole vocabulary for each token. Bulkhead gets no such help."""


async def rate(contender: Contender, bodies: list[Body]) -> float:
    """Output tokens a second, prefill included."""
    began = time.perf_counter()
    tokens, asked = await contender(bodies), sum(body["max_tokens"] for body in bodies)
    if tokens != asked:
        raise RuntimeError(f"asked for {asked} tokens and got {tokens}")
    return tokens / (time.perf_counter() - began)


@contextlib.asynccontextmanager
async def over_grpc(url: str, more: Body = {}) -> AsyncIterator[Contender]:  # noqa: B006
    async def stream(body: Body) -> int:
        return [part async for part in client.stream(**body | more)][-1].num_output_tokens

    async def run(bodies: list[Body]) -> int:
        return sum(await asyncio.gather(*map(stream, bodies)))

    async with AsyncClient(url) as client:
        yield run


@contextlib.asynccontextmanager
async def over_http(url: str, more: Body = {}) -> AsyncIterator[Contender]:  # noqa: B006
    async def run(bodies: list[Body]) -> int:
        timings = await endpoint.at_concurrency([body | more for body in bodies], len(bodies))
        if errors := [timing.error for timing in timings if timing.error]:
            raise RuntimeError(errors[0])
        return sum(timing.tokens for timing in timings)

    async with Endpoint(url) as endpoint:
        yield run


@contextlib.asynccontextmanager
async def llama_cpp(binary: Path, model: Path, flags: Sequence[str]) -> AsyncIterator[Contender]:
    (port,) = free_ports(1)
    command = [str(binary), "-m", str(model), "--host", "127.0.0.1", "--port", str(port), "-t", str(cores()), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: http(f"http://127.0.0.1:{port}/health")[0] == 200)
            async with over_http(f"http://127.0.0.1:{port}", _PEERS_TOP_K) as run:
                yield run
        finally:
            server.kill()


@contextlib.asynccontextmanager
async def openvino(python: Path, model: Path, flags: Sequence[str]) -> AsyncIterator[Contender]:
    """In its own process, with no server and no streaming to pay for."""

    async def run(bodies: list[Body]) -> int:
        assert child.stdin
        assert child.stdout
        print(json.dumps([body | _PEERS_TOP_K for body in bodies]), file=child.stdin, flush=True)
        return int(await asyncio.to_thread(child.stdout.readline))

    command = [str(python), "-P", str(Path(__file__).with_name("openvino_pipeline.py")), str(model), *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        yield run
