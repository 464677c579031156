"""Worker processes, and the group that they form. A group lives and dies as one."""

import subprocess
from pathlib import Path

import psutil

from llm_python.contract import lifetime
from llm_python.contract.channel import Outbox, endpoint
from llm_python.contract.messages import Assign, Beat, Cancel, Order, Setup, Submit
from llm_python.supervisor.setup import worker_environment

_SILENT_SECONDS = 10
_STOPPED_SECONDS = 1.5
_LOADING_SECONDS = 600


class WorkerProcess:
    """It starts as a spare: its imports done, and no model or device memory held."""

    def __init__(self, socket: Path, supervisor: str, setup: Setup) -> None:
        self._socket = socket
        self.inbox = endpoint(socket.parent, socket.name)
        self.process = subprocess.Popen(
            lifetime.python("llm_python.worker", self.inbox, supervisor, setup.kernels),
            stdin=subprocess.DEVNULL,
            env=worker_environment(setup),
            start_new_session=True,  # Ctrl-C is for tritonserver, which lets open streams finish
        )
        self.outbox = Outbox(self.inbox)
        self.silent_seconds = 0.0
        self.beat = Beat(0, 0)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def fault(self, loading: bool, step_timeout: float) -> str | None:
        if not self.alive:
            return lifetime.describe_exit(self.process.returncode)
        if (
            self.silent_seconds > _STOPPED_SECONDS
            and psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        ):
            return "was stopped by a signal"
        if self.silent_seconds > max(step_timeout, _LOADING_SECONDS if loading else _SILENT_SECONDS):
            return f"did not answer for {self.silent_seconds:.0f} s"
        if self.beat.stalled_seconds > max(step_timeout, _LOADING_SECONDS if loading else 0):
            return f"was stuck for {self.beat.stalled_seconds:.0f} s (step_timeout)"
        return None

    def kill(self) -> None:
        self.process.kill()
        self.outbox.close()
        self._socket.unlink(missing_ok=True)


class Group:
    def __init__(self, epoch: int, workers: list[WorkerProcess], setup: Setup, folder: Path) -> None:
        self.epoch, self.workers = epoch, workers
        self.served_seconds: float | None = None  # None while it loads
        self.refusal: str | None = None
        self._store = folder / f"store-{epoch}"
        for rank, worker in enumerate(workers):
            assignment = Assign(setup, rank, [worker.inbox for worker in workers], self._store.as_uri())
            worker.outbox.send(Order(epoch, assignment))

    def order(self, body: Submit | Cancel) -> None:
        self.workers[0].outbox.send(Order(self.epoch, body))

    def watch(self, elapsed: float, step_timeout: float) -> str | None:
        """Why the group has to be replaced, if it has."""
        if self.served_seconds is not None:
            self.served_seconds += elapsed
        faults = []
        for rank, worker in enumerate(self.workers):
            worker.silent_seconds += elapsed
            if fault := worker.fault(self.served_seconds is None, step_timeout):
                faults.append(f"rank {rank} {fault}")
        return self.refusal or " and ".join(faults) or None

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()
        self._store.unlink(missing_ok=True)
