"""Keeps each replica's group of workers alive: watches it, ends it whole, and starts the next, with backoff."""

import itertools
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from llm_python.contract.events import announce
from llm_python.contract.messages import Beat, Load, Ready, Refused, Report, Setup, Stepped
from llm_python.supervisor.group import Fault, Group, Hosts, Placement

_BACKOFF_SECONDS = (0, 0, 0.25, 0.5, 1, 2, 4)
"""The wait before each restart that follows no progress. After the last, the replica is given up."""

_RETRY_SECONDS = 30
_STABLE_SECONDS = 10


@dataclass
class Replica:
    number: int
    group: Group | None = None
    ready: Ready | None = None  # of its first group that loaded
    load: Load = field(default_factory=Load)
    failures: int = 0  # groups in a row that came to nothing
    cause: str = ""
    start_at: float = 0

    @property
    def serving(self) -> Group | None:
        return self.group if self.group and self.group.served_seconds is not None else None

    @property
    def given_up(self) -> bool:
        return self.failures > len(_BACKOFF_SECONDS) and not self.serving

    def retire(self, fault: Fault, had_work: bool) -> None:
        """A death at work is no failure to start: if a request is to blame, quarantine will find it."""
        served = self.group.served_seconds if self.group else None
        self.failures = 0 if served is not None and (had_work or served > _STABLE_SECONDS) else self.failures + 1
        for worker in self.group.workers if self.group else ():
            worker.kill()
        self.group, self.load, self.cause = None, Load(), fault.cause
        delay = _RETRY_SECONDS if self.given_up else _BACKOFF_SECONDS[max(self.failures - 1, 0)]
        self.start_at = time.monotonic() + delay


class Fleet:
    def __init__(self, setup: Setup, hosts: Hosts, step_timeout: float) -> None:
        self.setup, self.inbox = setup, hosts.inbox
        self.replicas = [Replica(number) for number in range(setup.replicas)]
        self._hosts, self._step_timeout = hosts, step_timeout
        self._epochs = itertools.count()
        self._watched_at = time.monotonic()

    @property
    def serving(self) -> dict[int, Group]:
        return {replica.number: group for replica in self.replicas if (group := replica.serving)}

    @property
    def ready(self) -> Ready | None:
        """Once every replica has loaded, the report of the one with the smallest pool."""
        reports = [replica.ready for replica in self.replicas if replica.ready]
        return min(reports, key=lambda report: report.pool_tokens) if len(reports) == len(self.replicas) else None

    @property
    def running(self) -> int:
        return sum(replica.load.running for replica in self.replicas)

    def receive(self) -> list[Stepped]:
        """What comes from a group that has been replaced is dropped, so one that was only cut off can add nothing."""
        current = {replica.group.epoch: replica for replica in self.replicas if replica.group}
        reports = [report for report in self.inbox.drain() if report.epoch in current]
        for report in reports:
            self._heed(current[report.epoch], report)
        return [report.body for report in reports if isinstance(report.body, Stepped)]

    def watch(self) -> list[tuple[Replica, Fault]]:
        """Starts what is missing, and says which replicas must be retired."""
        now = time.monotonic()
        # A long gap means that this process did not run, which says nothing about the workers.
        elapsed, self._watched_at = min(now - self._watched_at, 0.5), now
        faults = []
        for replica in self.replicas:
            outcome: Placement | Fault | None = None
            if replica.group:
                self._hosts.tend(replica.number, replica.group.served_seconds or 0)
                outcome = replica.group.watch(elapsed, self._step_timeout)
            elif now >= replica.start_at:
                outcome = self._hosts.place(replica.number)
            if isinstance(outcome, Placement):  # open sequences were admitted to the first group's pool
                pool_tokens = replica.ready.pool_tokens if replica.ready else self.setup.pool_tokens
                replica.group = Group(next(self._epochs), outcome, pool_tokens)
            elif outcome:
                faults.append((replica, outcome))
        return faults

    def close(self) -> None:
        for replica in self.replicas:
            replica.retire(Fault("died", "the server stopped"), had_work=False)
        self._hosts.close()

    def _heed(self, replica: Replica, report: Report) -> None:
        group, body = replica.group, report.body
        assert group
        worker = group.workers[report.rank]
        worker.silent_seconds = 0
        if isinstance(body, Stepped):
            replica.load = body.load
            replica.failures *= not body.updates
        elif isinstance(body, Refused):
            group.refusal = body.cause
        elif isinstance(body, Beat):
            if not (replica.ready or replica.number or report.rank or body.loaded == worker.beat.loaded):
                announce("progress", f"loading weights: {body.loaded:.0%}")
            worker.beat = body
        else:
            group.served_seconds, replica.ready = 0, replica.ready or body
            replaced = {
                op: None for setup in (self.setup, *(w.setup for w in group.workers)) for op in setup.replaced_ops
            }
            theirs = {"device": worker.setup.device, "kernels": worker.setup.kernels, "threads": worker.setup.threads}
            self.setup = replace(self.setup, replaced_ops=tuple(replaced), **theirs)  # under Ray, each machine decides
