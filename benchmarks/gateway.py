"""What the gateway and a JSON schema cost: throughput on `batch`, as a share of the gRPC ensemble's in the same run."""

import argparse
import asyncio
import random
import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import aiohttp
import msgspec

from benchmarks.throughput import Stream, rate, stream_grpc
from benchmarks.workloads import SAMPLING, WORKLOADS
from bulkhead import AsyncClient
from testbed.server import Server

_FIELDS = {
    "name": {"type": "string"},
    "year": {"type": "integer"},
    "kind": {"enum": ["person", "company", "licence"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 20}  # more than fits, so that every answer is as long


async def _last_event(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    async with session.post(url, json=body, raise_for_status=True) as response:
        return [msgspec.json.decode(line[6:]) async for line in response.content if line.startswith(b"data: {")][-1]


async def _openai(session: aiohttp.ClientSession, url: str, prompt: str, tokens: int) -> int:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **SAMPLING}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    return int((await _last_event(session, f"{url}/v1/completions", body))["usage"]["completion_tokens"])


async def _with_schema(client: AsyncClient, prompt: str, tokens: int) -> int:
    parts = [part async for part in client.stream(prompt, max_tokens=tokens, json_schema=_SCHEMA, **SAMPLING)]
    return parts[-1].num_output_tokens


async def _compare(server: Server, runs: int) -> None:
    workload, chance = WORKLOADS["batch"], random.Random(0)
    async with AsyncClient(server.url) as client, aiohttp.ClientSession() as session:
        ways: dict[str, Stream] = {
            "gRPC": partial(stream_grpc, client),
            "gateway, /v1/completions": partial(_openai, session, server.gateway),
            "gRPC with a JSON schema": partial(_with_schema, client),
        }
        rates = defaultdict(list)
        for stream in ways.values():
            await rate(stream, ["Warm up"], 20)
        for _ in range(runs):
            for name, stream in ways.items():
                rates[name].append(await rate(stream, workload.prompts(chance), workload.new_tokens))
    for name, values in rates.items():
        share = statistics.median(value / base for value, base in zip(values, rates["gRPC"], strict=True))
        print(
            f"{name:26}{statistics.median(values):8.1f} tokens/s ({min(values):.1f} to {max(values):.1f}){share:7.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bulkhead serve`.")
    parser.add_argument("--runs", type=int, default=5, help="of each way, in turn")
    arguments, flags = parser.parse_known_args()
    with Server(*flags) as server:
        asyncio.run(_compare(server, arguments.runs))


if __name__ == "__main__":
    main()
