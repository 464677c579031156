"""Output tokens a second, at the client and with prefill, through the gRPC ensemble and beside llama.cpp."""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks import llama_cpp
from benchmarks.workloads import SAMPLING, WORKLOADS, Workload
from bulkhead import AsyncClient
from testbed.server import Server

Stream = Callable[[str, int], Awaitable[int]]


async def stream_grpc(client: AsyncClient, prompt: str, tokens: int) -> int:
    parts = [part async for part in client.stream(prompt, max_tokens=tokens, ignore_eos=True, **SAMPLING)]
    return parts[-1].num_output_tokens


async def rate(stream: Stream, prompts: list[str], tokens: int) -> float:
    began = time.perf_counter()
    counts = await asyncio.gather(*(stream(prompt, tokens) for prompt in prompts))
    if set(counts) != {tokens}:
        raise RuntimeError(f"asked for {tokens} tokens and got {counts}")
    return sum(counts) / (time.perf_counter() - began)


async def _compare(url: str, peers: dict[str, str], workloads: dict[str, Workload], runs: int) -> None:
    async with AsyncClient(url) as client, aiohttp.ClientSession() as session:
        servers: dict[str, Stream] = {name: partial(llama_cpp.stream, session, peer) for name, peer in peers.items()}
        servers["Bulkhead"] = partial(stream_grpc, client)
        for stream in servers.values():
            await rate(stream, ["Warm up"], 200)
        chance = random.Random(0)
        for name, workload in workloads.items():
            rates = defaultdict(list)
            for _ in range(runs * (3 if workload.streams == 1 else 1)):
                prompts = workload.prompts(chance)
                for server, stream in servers.items():
                    rates[server].append(await rate(stream, prompts, workload.new_tokens))
            medians = {server: statistics.median(values) for server, values in rates.items()}
            for server, values in rates.items():
                print(f"{name:8}{server:44}{medians[server]:8.1f} tokens/s ({min(values):.1f} to {max(values):.1f})")
            if peers:
                print(f"{name:8}{'Bulkhead over the best':44}{medians.pop('Bulkhead') / max(medians.values()):8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bulkhead serve`.")
    parser.add_argument("--llama-server", type=Path, help="a natively built llama-server")
    parser.add_argument("--gguf", type=Path, help="the same model, converted at f16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "batch"])
    parser.add_argument("--runs", type=int, default=3, help="of each workload; three times as many of a lone stream")
    arguments, flags = parser.parse_known_args()
    with contextlib.ExitStack() as running:
        server, peers = running.enter_context(Server(*flags)), {}
        for settings in llama_cpp.SETTINGS if arguments.llama_server else ():
            peer = llama_cpp.llama_server(arguments.llama_server, arguments.gguf, settings)
            peers[f"llama.cpp {' '.join(settings)}"] = running.enter_context(peer)
        asyncio.run(
            _compare(server.url, peers, {name: WORKLOADS[name] for name in arguments.workloads}, arguments.runs)
        )


if __name__ == "__main__":
    main()
