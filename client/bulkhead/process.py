"""One run of tritonserver, with all that it starts and all that it leaves in /dev/shm."""

import asyncio
import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

from bulkhead.tritonserver import Tritonserver
from llm_python.contract import drain, lifetime

_BAD_CHECKS = 12
_DRAIN_SECONDS = 600
_UNLOAD_SECONDS = 5  # Triton would wait out its whole timeout for idle clients, and for requests that are long gone


class Signals:
    """Counts the signals that ask the running event loop's program to stop."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it
                asyncio.get_running_loop().add_signal_handler(number, self._add)

    def _add(self) -> None:
        self.count += 1


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


class ServerProcess:
    def __init__(
        self, server: Tritonserver, arguments: list[str], on_line: Callable[[str], None], hidden: Collection[str] = ()
    ) -> None:
        """The variables named in `hidden` are not passed on."""
        self._region = f"bulkhead_{secrets.token_hex(8)}_"
        self._scratch = tempfile.TemporaryDirectory(prefix="bulkhead-")
        self._drain_file = Path(self._scratch.name, "drain")
        environment = {name: value for name, value in server.environment().items() if name not in hidden}
        command = server.command([*arguments, f"--backend-config=python,shm-region-prefix-name={self._region}"])
        self._process = subprocess.Popen(
            lifetime.bound(command, signal.SIGTERM),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment | {"TMPDIR": self._scratch.name, drain.VARIABLE: str(self._drain_file)},
            start_new_session=True,
            errors="replace",
        )
        self._root = psutil.Process(self._process.pid)
        self._stubs: list[psutil.Process] = []
        self._bad_checks = 0
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    @property
    def ending(self) -> str | None:
        code = self._process.poll()
        return None if code is None else f"tritonserver {lifetime.describe_exit(code)}"

    @property
    def status(self) -> int:
        """Once it has ended, as a shell would give it."""
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def note_stubs(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._stubs = self._root.children()

    def fault(self, loaded: bool) -> str | None:
        """Triton never restarts a stub, and goes on saying that it is ready."""
        if not loaded:
            self.note_stubs()
        statuses = {_status(process) for process in (self._root, *self._stubs)}
        self._bad_checks = self._bad_checks + 1 if statuses & {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE} else 0
        lasting = self._bad_checks > _BAD_CHECKS  # while models load, Triton may end a stub itself
        if self.ending or (psutil.STATUS_ZOMBIE in statuses and (loaded or lasting)):
            return self.ending or "one of its Python stubs died"
        return "it or one of its Python stubs was stopped by a signal" if lasting else None

    async def stop(self, signals: Signals) -> None:
        """Lets open streams end and then the models unload, unless a second signal comes. `kill` must follow."""

        async def wait(seconds: float, over: Callable[[], bool] = lambda: False) -> None:
            deadline = time.monotonic() + seconds
            while not (over() or self.ending or signals.count > 1) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)

        await wait(_DRAIN_SECONDS, lambda: drain.drained(self._drain_file))
        self._process.terminate()
        await wait(_UNLOAD_SECONDS)

    def kill(self) -> None:
        """Ends what is left, and removes what it held."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # tritonserver and its stubs; the workers die with them
        self._process.wait()
        self._reader.join(10)  # the pipe closes when the last of them has gone
        for region in Path("/dev/shm").glob(f"{self._region}*"):
            region.unlink(missing_ok=True)
        self._scratch.cleanup()

    def _read(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for line in log:
                on_line(line.rstrip("\n"))


async def run_stock(server: Tritonserver, arguments: list[str]) -> int:
    """Runs tritonserver once, with its whole log, until it ends or a signal comes. Returns the exit status."""
    signals = Signals()
    process = ServerProcess(server, arguments, lambda line: print(line, file=sys.stderr, flush=True))
    try:
        while not signals.count:
            if process.ending:
                return process.status
            await asyncio.sleep(0.2)
        await process.stop(signals)
        return 0
    finally:
        process.kill()
