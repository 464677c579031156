"""When rank 0 tells the supervisor of its steps. On a CPU, each report wakes processes on the kernels' cores."""

import time
from collections.abc import Callable

from llm_python.contract.jobs import Update
from llm_python.contract.messages import PROGRESS_TOKENS

_HOLD_SECONDS = {"cpu": 0.02, "cuda": 0.0}


class Reports:
    """Only tokens in the middle of their sequences wait. Those that die with the worker are drawn again, the same."""

    def __init__(self, device: str, send: Callable[[list[Update]], None]) -> None:
        self._hold, self._send = _HOLD_SECONDS[device], send
        self._held: list[Update] = []
        self._sent_at, self._plain_steps = 0.0, 0

    def add(self, updates: list[Update]) -> None:
        """Takes a step's updates. A sequence's first few go at once, since they can clear it of suspicion."""
        self._held += updates
        plain = updates and not any(u.finish or u.error or u.cached_tokens is not None for u in updates)
        self._plain_steps = self._plain_steps + 1 if plain else 0
        if self._plain_steps < PROGRESS_TOKENS or time.monotonic() >= self._sent_at + self._hold:
            self._report()

    def release(self) -> None:
        if self._held:
            self._report()

    def _report(self) -> None:
        held, self._held, self._sent_at = self._held, [], time.monotonic()
        self._send(held)
