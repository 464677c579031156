"""Two replicas: the longest pause when one is killed under load, and the cache hits that routing by prefix gains."""

import random
from itertools import pairwise

import psutil

from bulkhead.bench.workloads import passage
from testbed.server import Server, wait_until
from testbed.streams import Background, seeded

_STREAMS, _KILLS = 8, 3
_PREFIXES, _TURNS = 5, 4


def _open_streams(server: Server) -> list[Background]:
    return [Background(server.client, f"Story {i}. Once upon a time", **seeded(i, 150)) for i in range(_STREAMS)]


def _pauses(server: Server) -> list[float]:
    expected, pauses = [stream.answer() for stream in _open_streams(server)], []
    for kill in range(_KILLS):
        wait_until(lambda: server.metric("ready") == 2)
        server.settle()
        victim, streams = psutil.Process(int(server.metric("worker_pid", replica=kill % 2))), _open_streams(server)
        streams[-1].wait_for(20)
        victim.kill()
        if [stream.answer() for stream in streams] != expected:
            raise RuntimeError("a stream changed")
        pauses.append(max(b - a for stream in streams for a, b in pairwise(stream.arrivals)))
    return pauses


def _hits(server: Server, routed: bool) -> float:
    """Round robin's hits are measured by giving alternate requests different salts, which is two separate caches."""
    chance = random.Random(routed)
    prefixes = [passage(500, chance) for _ in range(_PREFIXES)]
    prompts = [prefix + passage(35, chance) for _ in range(_TURNS) for prefix in prefixes]
    requests = [
        (prompt, {"max_tokens": 8, "cache_salt": "" if routed else str(i % 2)}) for i, prompt in enumerate(prompts)
    ]
    answers = [answer for _, answer in server.client.as_completed(requests, 4) if not isinstance(answer, Exception)]
    return sum(answer.cached_tokens for answer in answers) / sum(answer.num_input_tokens for answer in answers)


def main() -> None:
    with Server("--replicas=2") as server:
        print(f"longest pause after each SIGKILL: {', '.join(f'{pause:.2f} s' for pause in _pauses(server))}")
        wait_until(lambda: server.metric("ready") == 2)
        print(f"prompt tokens cached: {_hits(server, True):.0%} routed, {_hits(server, False):.0%} in round robin")


if __name__ == "__main__":
    main()
