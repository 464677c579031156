"""Time and memory at ten times the size, and the longest gap that a prompt at the context limit leaves in a stream.

The sizes are run on a tiny model, which hides none of the server's own work.
"""

import itertools
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bulkhead import Client
from bulkhead.bench.workloads import passage
from bulkhead_kernels.ops import BLOCK_SIZE
from testbed.checkpoints import VOCABULARY, write_tiny
from testbed.server import Server
from testbed.streams import Background, seeded

_CHANCE = random.Random(0)
_SAMPLED = {"ignore_eos": True, "temperature": 0.8, "top_p": 0.95}
_CONTEXT = 8192  # of the default model


def _ids(count: int) -> list[int]:
    return _CHANCE.choices(range(3, VOCABULARY), k=count)


def _long_prompt(client: Client, size: int) -> object:
    return client.generate(_ids(size), max_tokens=1)


def _long_answer(client: Client, size: int) -> object:
    return list(client.stream(_ids(8), max_tokens=size, repetition_penalty=1.1, return_log_probs=True, **_SAMPLED))


def _many_requests(client: Client, size: int) -> None:
    for result in client.generate_batch([_ids(100) for _ in range(size)], size, max_tokens=8, **_SAMPLED):
        if isinstance(result, Exception):
            raise result


def _many_stops(client: Client, size: int) -> object:
    return list(client.stream(_ids(8), max_tokens=500, stop=[f"<stop {n}>" for n in range(size)], **_SAMPLED))


def _seconds(work: Callable[[Client, int], object], client: Client, size: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        work(client, size)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(3))


def _sizes(server: Server) -> None:
    _seconds(_many_requests, server.client, 20)
    server.settle()
    client, before = server.client, server.memory()
    print("| What grows | From | Seconds | At ten times | Ratio | Memory gained, MB |")

    def report(name: str, size: int, small: float, large: float) -> None:
        nonlocal before
        now = server.memory()
        gained, before = (now - before) / 1e6, now
        print(f"| {name} | {size} | {small:.3f} | {large:.3f} | {large / small:.1f} | {gained:.0f} |", flush=True)

    times = []
    for blocks in (1000, 9000):
        client.generate_batch([_ids(321) for _ in range(blocks // 10)], max_tokens=1)
        times.append(_seconds(_many_requests, client, 20))
    report("cached blocks", 1000, *times)
    pool = re.search(r"(\d+) tokens, ([\d.]+) GB", server.log)
    assert pool
    block_bytes = BLOCK_SIZE * float(pool[2]) * 1e9 / int(pool[1])
    print(f"(The keys and values of 10,000 blocks are {block_bytes / 100:.0f} MB.)")
    for name, work, size in (
        ("prompt tokens", _long_prompt, 1500),
        ("output tokens", _long_answer, 500),
        ("requests at once", _many_requests, 100),
        ("stop strings", _many_stops, 25),
    ):
        report(name, size, _seconds(work, client, size), _seconds(work, client, 10 * size))


def _longest_gap(server: Server) -> None:
    beside = Background(server.client, "Beside", **seeded(1, 300))
    beside.wait_for(1)
    began = time.perf_counter()
    server.client.generate(passage(2 * _CONTEXT, _CHANCE), truncate=_CONTEXT - 1, max_tokens=1)
    seconds = time.perf_counter() - began
    beside.answer()
    gap = max(later - earlier for earlier, later in itertools.pairwise(beside.arrivals))
    print(f"A prompt of {_CONTEXT - 1} tokens took {seconds:.1f} s. The longest gap beside it: {gap:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny(Path(folder), "llama", max_position_embeddings=16384)
        with Server("--model-id", model, "--max-batch-total-tokens=400000") as server:
            _sizes(server)
    with Server() as server:
        _longest_gap(server)


if __name__ == "__main__":
    main()
