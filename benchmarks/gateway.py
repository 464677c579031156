"""What the gateway and a JSON schema cost: throughput on `batch`, as a share of the gRPC ensemble's in the same run."""

import argparse
import asyncio
import random
import statistics
from collections import defaultdict

from benchmarks.contenders import over_grpc, over_http, rate
from bulkhead.bench.workloads import WORKLOADS
from testbed.server import Server

_FIELDS = {
    "name": {"type": "string"},
    "year": {"type": "integer"},
    "kind": {"enum": ["person", "company", "licence"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
_RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 20}  # more than fits, so that every answer is as long


async def _compare(server: Server, runs: int) -> None:
    workload, chance = WORKLOADS["batch"], random.Random(0)
    async with (
        over_grpc(server.url) as grpc,
        over_http(server.gateway) as gateway,
        over_grpc(server.url, {"json_schema": _SCHEMA, "ignore_eos": False}) as with_schema,
    ):
        ways = {"gRPC": grpc, "gateway, /v1/completions": gateway, "gRPC with a JSON schema": with_schema}
        rates = defaultdict(list)
        for way in ways.values():
            await rate(way, workload.bodies(1, chance))
        for _ in range(runs):
            for name, way in ways.items():
                rates[name].append(await rate(way, workload.bodies(workload.streams, chance)))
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
