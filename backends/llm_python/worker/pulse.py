"""Tells the supervisor that this worker is there, and for how long its work has not moved.

A worker on another machine cannot die with its supervisor. It holds a lease instead, and exits once it has not
reached the supervisor for that long.
"""

import os
import threading
import time

from llm_python.contract.channel import Outbox
from llm_python.contract.messages import BEAT_SECONDS, Beat, Report

_LEASE_SECONDS = 15


class Pulse:
    def __init__(self, supervisor: str, secret: str, epoch: int, rank: int) -> None:
        self.waiting = False  # for orders, which is no stall
        self._moves = 0
        self._loaded = 0.0
        threading.Thread(target=self._beat, args=(supervisor, secret, epoch, rank), daemon=True).start()

    def moved(self) -> None:
        self._moves += 1

    def loaded(self, share: float) -> None:
        self._loaded = share
        self.moved()

    def _beat(self, supervisor: str, secret: str, epoch: int, rank: int) -> None:
        outbox = Outbox(supervisor, secret, watched=bool(secret))
        moves, stalled, unheard = -1, 0.0, 0.0
        while True:
            # Counted in beats, not by the clock, so that a pause of the whole machine is not a stall.
            stalled = stalled + BEAT_SECONDS if moves == self._moves and not self.waiting else 0.0
            moves = self._moves
            heard = outbox.send(Report(epoch, rank, Beat(stalled, self._loaded)))
            unheard = 0.0 if heard else unheard + BEAT_SECONDS
            if unheard > _LEASE_SECONDS:
                os._exit(1)
            time.sleep(BEAT_SECONDS)
