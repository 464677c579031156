"""Worker processes, wherever they run, and the group that they form. A group lives and dies as one."""

import abc
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from llm_python.contract.channel import Inbox, Outbox
from llm_python.contract.messages import Assign, Beat, Cancel, Order, Report, Setup, Submit

FaultKind = Literal["died", "stuck", "refused", "unplaced"]

_SILENT_SECONDS = 10
_STOPPED_SECONDS = 1.5
_LOADING_SECONDS = 600


class Fault(NamedTuple):
    kind: FaultKind
    cause: str


class Worker(abc.ABC):
    def __init__(self, pid: int, inbox: str, setup: Setup, secret: str = "") -> None:
        self.pid, self.inbox, self.setup = pid, inbox, setup
        self.outbox = Outbox(inbox, secret)
        self.silent_seconds = 0.0
        self.beat = Beat(0, 0)

    @property
    @abc.abstractmethod
    def ending(self) -> str | None:
        """How it ended, if it has."""

    @property
    def stopped(self) -> bool:
        return False

    def kill(self) -> None:
        self.outbox.close()

    def fault(self, loading: bool, step_timeout: float) -> Fault | None:
        if self.ending:
            return Fault("died", self.ending)
        if self.silent_seconds > _STOPPED_SECONDS and self.stopped:
            return Fault("stuck", "was stopped by a signal")
        if self.silent_seconds > (_LOADING_SECONDS if loading else _SILENT_SECONDS):
            return Fault("stuck", f"did not answer for {self.silent_seconds:.0f} s")
        if self.beat.stalled_seconds > max(step_timeout, _LOADING_SECONDS if loading else 0):
            return Fault("stuck", f"was stuck for {self.beat.stalled_seconds:.0f} s (step_timeout)")
        return None


class Placement(NamedTuple):
    workers: list[Worker]
    store: str


class Hosts(Protocol):
    """Where workers come from: this machine, or a Ray cluster."""

    inbox: Inbox[Report]

    def place(self, replica: int) -> Placement | Fault | None:
        """Workers for the replica's next group; None to be asked again."""

    def tend(self, replica: int, served_seconds: float) -> None:
        """Called often while the replica has a group."""

    def close(self) -> None: ...


class Group:
    def __init__(self, epoch: int, placement: Placement, pool_tokens: int | None) -> None:
        self.epoch, self.workers = epoch, placement.workers
        self.served_seconds: float | None = None  # None while it loads
        self.refusal: str | None = None
        inboxes = [worker.inbox for worker in self.workers]
        for rank, worker in enumerate(self.workers):
            setup = replace(worker.setup, pool_tokens=pool_tokens)
            worker.outbox.send(Order(epoch, Assign(setup, rank, inboxes, placement.store)))

    def order(self, body: Submit | Cancel) -> None:
        self.workers[0].outbox.send(Order(self.epoch, body))

    def watch(self, elapsed: float, step_timeout: float) -> Fault | None:
        """Why the group has to be replaced, if it has."""
        if self.served_seconds is not None:
            self.served_seconds += elapsed
        faults = []
        for rank, worker in enumerate(self.workers):
            worker.silent_seconds += elapsed
            if fault := worker.fault(self.served_seconds is None, step_timeout):
                faults.append(Fault(fault.kind, f"rank {rank} {fault.cause}"))
        if self.refusal:
            return Fault("refused", self.refusal)
        return Fault(faults[0].kind, " and ".join(fault.cause for fault in faults)) if faults else None
