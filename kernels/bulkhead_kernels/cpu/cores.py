"""Gives up threads while other programs hold their cores, and takes them back when cores fall idle.

Every product waits for its slowest thread. Beside one busy process, two threads on two cores are several times slower
than one. No result depends on the number of threads.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import numba
import torch

_WINDOW_SECONDS = 0.3


class _Reading(NamedTuple):
    at: float
    idle: float  # seconds, of the cores that this process may use
    queued: dict[str, float]  # seconds that each of its threads has waited for a core


def _read() -> _Reading:
    ours, queued = {f"cpu{core}" for core in os.sched_getaffinity(0)}, {}
    lines = (line.split(maxsplit=5) for line in Path("/proc/stat").read_text().splitlines())
    idle = sum(int(fields[4]) for fields in lines if fields[0] in ours) / os.sysconf("SC_CLK_TCK")
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # it has ended, or this kernel does not count
            queued[thread] = int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    return _Reading(time.monotonic(), idle, queued)


class Governor:
    def __init__(self) -> None:
        self._last = _read()

    def __call__(self) -> None:
        """To be called before each step, on the thread that runs the kernels."""
        if time.monotonic() < self._last.at + _WINDOW_SECONDS:
            return
        before, self._last = self._last, _read()
        queued = sum(seconds - before.queued.get(thread, 0) for thread, seconds in self._last.queued.items())
        spare_cores = round((self._last.idle - before.idle - queued) / (self._last.at - before.at))
        threads = min(max(numba.get_num_threads() + spare_cores, 1), numba.config.NUMBA_NUM_THREADS)
        if threads != numba.get_num_threads():
            numba.set_num_threads(threads)
            torch.set_num_threads(threads)
