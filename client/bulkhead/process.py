"""One run of tritonserver, with all that it starts and all that it leaves in /dev/shm."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from bulkhead.tritonserver import Tritonserver
from llm_python.contract import lifetime
from llm_python.contract.settings import VARIABLES

_STOPPED_CHECKS = 12


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


class ServerProcess:
    def __init__(self, server: Tritonserver, arguments: list[str], on_line: Callable[[str], None]) -> None:
        self._region = f"bulkhead_{secrets.token_hex(8)}_"
        self._scratch = tempfile.TemporaryDirectory(prefix="bulkhead-")
        # The settings are all in model.json by now, where a variable would override a flag.
        environment = {name: value for name, value in server.environment().items() if name not in VARIABLES}
        command = server.command([*arguments, f"--backend-config=python,shm-region-prefix-name={self._region}"])
        self._process = subprocess.Popen(
            lifetime.bound(command, signal.SIGTERM),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment | {"TMPDIR": self._scratch.name},
            start_new_session=True,
            errors="replace",
        )
        self._root = psutil.Process(self._process.pid)
        self._stubs: list[psutil.Process] = []
        self._stopped_checks = 0
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    @property
    def ending(self) -> str | None:
        code = self._process.poll()
        return None if code is None else f"tritonserver {lifetime.describe_exit(code)}"

    def note_stubs(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._stubs = self._root.children()

    def fault(self, loaded: bool) -> str | None:
        """Triton never restarts a stub, and goes on saying that it is ready."""
        if not loaded:
            self.note_stubs()
        statuses = {_status(process) for process in (self._root, *self._stubs)}
        self._stopped_checks = self._stopped_checks + 1 if psutil.STATUS_STOPPED in statuses else 0
        if self._stopped_checks > _STOPPED_CHECKS:
            return "it or one of its Python stubs was stopped by a signal"
        if self.ending or (loaded and psutil.STATUS_ZOMBIE in statuses):
            return self.ending or "it or one of its Python stubs died"
        return None

    def terminate(self) -> None:
        """Triton lets open streams finish first."""
        self._process.terminate()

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
