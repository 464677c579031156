"""Preprocessing's estimate of how many sequences are open, so that overload is refused before it costs anything."""

import threading
import time
from collections import deque
from pathlib import Path

from llm_python.contract.admission import check_room
from llm_python.contract.channel import Inbox, endpoint
from llm_python.contract.limits import Limits
from llm_python.steps.envelopes import OCCUPANCY_SOCKET, Occupancy, Ticket

_STALE_SECONDS = 5
"""Older news is dropped: a cancelled request may never reach the LLM, and a reloaded LLM starts empty."""


class Turnstile:
    """Counts what the LLM last reported, what is on its way there, and what is being prepared."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._inbox = Inbox(endpoint(folder, OCCUPANCY_SOCKET), Occupancy)
        self._limits = limits
        self._lock = threading.Lock()
        self._reported, self._reported_at = Occupancy(0, 0), 0.0
        self._passed: deque[tuple[int, int, float]] = deque()  # serial, sequences, when
        self._preparing = self._serial = 0

    def enter(self, sequences: int) -> None:
        with self._lock:
            now = time.monotonic()
            if news := self._inbox.drain():
                self._reported, self._reported_at = news[-1], now
            while self._passed and (
                self._passed[0][0] <= self._reported.serial or self._passed[0][2] < now - _STALE_SECONDS
            ):
                self._passed.popleft()
            reported = self._reported.sequences if self._reported_at > now - _STALE_SECONDS else 0
            check_room(reported + sum(count for _, count, _ in self._passed) + self._preparing, sequences, self._limits)
            self._preparing += sequences

    def turn_back(self, sequences: int) -> None:
        with self._lock:
            self._preparing -= sequences

    def pass_on(self, sequences: int, echoes: list[str]) -> Ticket:
        with self._lock:
            self._preparing -= sequences
            self._serial += 1
            self._passed.append((self._serial, sequences, time.monotonic()))
            return Ticket(echoes, self._inbox.url, self._serial)
