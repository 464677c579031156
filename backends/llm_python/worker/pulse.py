"""Tells the supervisor that this worker is there, and for how long its work has not moved."""

import threading
import time

from llm_python.contract.channel import Outbox
from llm_python.contract.messages import BEAT_SECONDS, Beat, Report


class Pulse:
    def __init__(self, supervisor: str, epoch: int, rank: int) -> None:
        self.waiting = False  # for orders, which is no stall
        self._moves = 0
        self._loaded = 0.0
        threading.Thread(target=self._beat, args=(supervisor, epoch, rank), daemon=True).start()

    def moved(self) -> None:
        self._moves += 1

    def loaded(self, share: float) -> None:
        self._loaded = share
        self.moved()

    def _beat(self, supervisor: str, epoch: int, rank: int) -> None:
        outbox = Outbox(supervisor)
        moves, stalled = -1, 0.0
        while True:
            # Counted in beats, not by the clock, so that a pause of the whole machine is not a stall.
            stalled = stalled + BEAT_SECONDS if moves == self._moves and not self.waiting else 0.0
            moves = self._moves
            outbox.send(Report(epoch, rank, Beat(stalled, self._loaded)))
            time.sleep(BEAT_SECONDS)
