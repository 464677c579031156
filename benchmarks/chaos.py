"""Kills and stops workers at random moments under 16 streams, and checks that none is lost, hung or changed."""

import argparse
import contextlib
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil

from bulkhead.bench.workloads import passage
from testbed.server import Server, is_running, wait_until
from testbed.streams import Answer, Background, seeded

_STREAMS = 16


def _answer(server: Server, number: int) -> Answer:
    chance = random.Random(number)
    return Background(
        server.client, passage(chance.randrange(20, 60), chance), **seeded(number, chance.randrange(20, 80))
    ).answer()


def _keep_streaming(server: Server, number: int, expected: Answer, over: Event) -> int:
    finished = 0
    while not over.is_set():
        if _answer(server, number) != expected:
            raise RuntimeError(f"stream {number} changed")
        finished += 1
    return finished


def _strike(server: Server, chance: random.Random, ranks: int) -> str:
    """Waits for a moment of a random kind, signals a random rank, and says what the group was doing."""
    if chance.random() < 0.7:
        wait_until(lambda: server.metric("ready"))
        time.sleep(chance.choice([0.5, 8]) * chance.random())
        if chance.random() < 0.5:
            wait_until(lambda: not server.metric("requests_waiting"))
    else:
        time.sleep(chance.random())
    victim, sign = server.worker(chance.randrange(ranks)), chance.choice([signal.SIGKILL, signal.SIGSTOP])
    moment = "loading" if not server.metric("ready") else "prefill" if server.metric("requests_waiting") else "decode"
    if not is_running(victim):
        raise psutil.NoSuchProcess(victim.pid)
    victim.send_signal(sign)
    wait_until(lambda: not is_running(victim))
    return f"{sign.name} in {moment}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bulkhead serve`.")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--num-shard", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    chance, over, faults = random.Random(arguments.seed), Event(), Counter[str]()
    family: set[psutil.Process] = set()
    with Server(f"--num-shard={arguments.num_shard}", *flags) as server, ThreadPoolExecutor(_STREAMS) as threads:
        expected = list(threads.map(lambda number: _answer(server, number), range(_STREAMS)))
        streams = [threads.submit(_keep_streaming, server, n, expected[n], over) for n in range(_STREAMS)]
        try:
            while faults.total() < arguments.faults:
                family.update(server.processes())
                with contextlib.suppress(psutil.NoSuchProcess):  # the metric named one that had just gone
                    faults[_strike(server, chance, arguments.num_shard)] += 1
        finally:
            over.set()
        finished = sum(stream.result() for stream in streams)
        server.wait_idle()
        restarts = server.metric("restarts_total")
        server.process.terminate()
        server.process.wait(60)
    if left := list(filter(is_running, family)):
        raise RuntimeError(f"processes were left: {left}")
    print(f"{dict(sorted(faults.items()))}\n{restarts:.0f} restarts; {finished} streams unchanged; no process is left")


if __name__ == "__main__":
    main()
