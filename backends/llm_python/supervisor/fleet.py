"""Keeps one group of workers alive: watches it, ends it whole, and starts the next from warm spares."""

import itertools
import time
from pathlib import Path

from msgspec.structs import replace

from llm_python.contract.channel import Inbox, endpoint
from llm_python.contract.events import announce
from llm_python.contract.messages import Beat, Ready, Refused, Report, Setup, Stepped
from llm_python.supervisor.group import Group, WorkerProcess

_SPARES_AFTER_SECONDS = 1.0  # their imports would slow the streams that are resuming
_REAPING_SECONDS = 30


class Fleet:
    """For one thread, with which the workers die."""

    def __init__(self, setup: Setup, folder: Path, step_timeout: float) -> None:
        self.setup = setup
        self.inbox = Inbox(endpoint(folder, "supervisor"), Report)
        self.group: Group | None = None
        self.ready: Ready | None = None  # of the first group that loaded
        self._folder, self._step_timeout = folder, step_timeout
        self._numbers = itertools.count()
        self._spares: list[WorkerProcess] = []
        self._dying: list[WorkerProcess] = []
        self._start_at = self._spares_at = self._watched_at = time.monotonic()

    @property
    def serving(self) -> Group | None:
        return self.group if self.group and self.group.served_seconds is not None else None

    def receive(self) -> list[Stepped]:
        steps = []
        for report in self.inbox.drain():
            group, body = self.group, report.body
            if group is None or report.epoch != group.epoch:
                continue
            worker = group.workers[report.rank]
            worker.silent_seconds = 0
            if isinstance(body, Stepped):
                steps.append(body)
            elif isinstance(body, Refused):
                group.refusal = body.cause
            elif isinstance(body, Beat):
                if not (self.ready or report.rank or body.loaded == worker.beat.loaded):
                    announce("progress", f"loading weights: {body.loaded:.0%}")
                worker.beat = body
            else:
                group.served_seconds, self.ready = 0, self.ready or body
                self.setup = replace(self.setup, pool_tokens=body.pool_tokens)  # open sequences were admitted to this
                self._spares_at = time.monotonic() + _SPARES_AFTER_SECONDS
        return steps

    def watch(self) -> str | None:
        """Starts what is missing. Returns why the group has to be replaced, if it has."""
        now = time.monotonic()
        # A long gap means that this process did not run, which says nothing about the workers.
        elapsed, self._watched_at = min(now - self._watched_at, 0.5), now
        self._dying = [worker for worker in self._dying if worker.alive]
        if self.group:
            if self.serving and now >= self._spares_at:
                self._top_up_spares()
                self._spares_at = now + 5
            return self.group.watch(elapsed, self._step_timeout)
        if now >= self._start_at + (_REAPING_SECONDS if self._dying else 0):  # their memory is needed
            self._top_up_spares()
            self.group, self._spares = Group(next(self._numbers), self._spares, self.setup, self._folder), []
        return None

    def replace_group(self, delay: float) -> None:
        assert self.group
        self.group.kill()
        self._dying += self.group.workers
        self.group, self._start_at = None, time.monotonic() + delay

    def close(self) -> None:
        if self.group:
            self.replace_group(0)
        for worker in self._spares + self._dying:
            worker.kill()
            worker.process.wait()
        self.inbox.close()

    def _top_up_spares(self) -> None:
        for worker in [spare for spare in self._spares if not spare.alive]:
            worker.kill()
            self._spares.remove(worker)
        while len(self._spares) < self.setup.ranks:
            self._spares.append(
                WorkerProcess(self._folder / f"worker-{next(self._numbers)}", self.inbox.url, self.setup)
            )
