"""Gives up threads while other programs hold their cores, and takes them back when cores fall idle.

Every product waits for its slowest thread. Beside one busy process, two threads on two cores are several times slower
than one. No result depends on the number of threads.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

import numba

_WINDOW_SECONDS = 0.3
_SPARE = (1, 3, 4)  # a core's nice, idle and iowait ticks


class _Reading(NamedTuple):
    at: float
    idle: float  # seconds in which the cores that this process may use had nothing to do but niced work
    queued: dict[str, float]  # seconds that each of its threads has waited for a core


def _read() -> _Reading | None:
    """None where the system does not tell, or numbers a container's cores in its own way; or if a thread just ended."""
    try:
        lines = {name: ticks for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines())}
        idle = sum(int(lines[f"cpu{core}"][kind]) for core in os.sched_getaffinity(0) for kind in _SPARE)
        threads = Path("/proc/self/task").iterdir()
        queued = {thread.name: int((thread / "schedstat").read_bytes().split()[1]) / 1e9 for thread in threads}
    except (OSError, LookupError):
        return None
    return _Reading(time.monotonic(), idle / os.sysconf("SC_CLK_TCK"), queued)


class Governor:
    """It leaves torch's threads alone, since torch's sums may depend on their number."""

    def __init__(self) -> None:
        self._last = _read()

    def __call__(self) -> None:
        before = self._last
        if before and time.monotonic() > before.at + _WINDOW_SECONDS and (now := _read()):
            queued = sum(seconds - before.queued.get(thread, 0) for thread, seconds in now.queued.items())
            spare_cores = round((now.idle - before.idle - queued) / (now.at - before.at))
            numba.set_num_threads(min(max(numba.get_num_threads() + spare_cores, 1), numba.config.NUMBA_NUM_THREADS))
            self._last = now
