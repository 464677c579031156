"""Workers on this machine. Each replica keeps a warm spare for each rank: imports done, and no model or device held."""

import itertools
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import psutil
from msgspec.structs import replace

from llm_python.contract import lifetime
from llm_python.contract.channel import Inbox, endpoint
from llm_python.contract.messages import Report, Setup
from llm_python.supervisor.group import Placement, Worker
from llm_python.supervisor.setup import worker_environment

_SPARES_AFTER_SECONDS = 1  # their imports would slow the streams that are resuming
_SPARES_EVERY_SECONDS = 5
_REAPING_SECONDS = 30


def start_worker(inbox: str, supervisor: str, setup: Setup, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        lifetime.python("llm_python.worker", inbox, supervisor, setup.kernels),
        stdin=subprocess.DEVNULL,
        env=worker_environment(setup) | variables,
        start_new_session=True,  # Ctrl-C is for the launcher, which lets open streams finish
    )


class LocalWorker(Worker):
    def __init__(self, socket: Path, supervisor: str, setup: Setup) -> None:
        self._socket = socket
        self.process = start_worker(endpoint(socket.parent, socket.name), supervisor, setup, {})
        self.killed_at = 0.0
        super().__init__(self.process.pid, endpoint(socket.parent, socket.name), setup)

    @property
    def ending(self) -> str | None:
        code = self.process.poll()
        return None if code is None else lifetime.describe_exit(code)

    @property
    def stopped(self) -> bool:
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    @property
    def store(self) -> Path:
        """Where its group meets, if it is rank 0."""
        return self._socket.with_suffix(".store")

    def kill(self) -> None:
        super().kill()
        self.process.kill()
        self.killed_at = time.monotonic()
        for path in (self._socket, self.store):
            path.unlink(missing_ok=True)


class LocalHosts:
    """For one thread, with which the workers die."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self.inbox = Inbox(endpoint(folder, "supervisor"), Report)
        self._setup, self._folder = setup, folder
        self._numbers = itertools.count()
        self._spares: defaultdict[int, list[LocalWorker]] = defaultdict(list)
        self._placed: defaultdict[int, list[LocalWorker]] = defaultdict(list)
        self._tended_at: defaultdict[int, float] = defaultdict(float)

    def place(self, replica: int) -> Placement | None:
        now = time.monotonic()
        if any(not worker.ending and now < worker.killed_at + _REAPING_SECONDS for worker in self._placed[replica]):
            return None  # their memory is needed
        self._top_up(replica)
        workers = self._placed[replica] = self._spares.pop(replica)
        self._tended_at[replica] = 0
        return Placement(list(workers), workers[0].store.as_uri())

    def tend(self, replica: int, served_seconds: float) -> None:
        now = time.monotonic()
        if served_seconds > _SPARES_AFTER_SECONDS and now > self._tended_at[replica] + _SPARES_EVERY_SECONDS:
            self._tended_at[replica] = now
            self._top_up(replica)

    def close(self) -> None:
        workers = [worker for held in (*self._spares.values(), *self._placed.values()) for worker in held]
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.process.wait()
        self.inbox.close()

    def _top_up(self, replica: int) -> None:
        spares, ranks = self._spares[replica], self._setup.ranks
        for worker in [spare for spare in spares if spare.ending]:
            worker.kill()
            spares.remove(worker)
        setup = replace(self._setup, gpu_ids=self._setup.gpu_ids[replica * ranks : (replica + 1) * ranks])
        while len(spares) < ranks:
            spares.append(LocalWorker(self._folder / f"w{next(self._numbers)}", self.inbox.url, setup))
