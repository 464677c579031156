"""A real server on free loopback ports, started as users start it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

from bulkhead import Client

Value = TypeVar("Value")
ROOT = Path(__file__).parent.parent
BULKHEAD = [sys.executable, "-m", "bulkhead"]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition: Callable[[], Value], seconds: float = 120) -> Value:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s")
        time.sleep(0.05)
    return value


def http(url: str | urllib.request.Request, body: bytes | None = None) -> tuple[int, str]:
    """The status and the text of a GET, or of a POST if there is a body. Status 0 means no connection."""
    try:
        with urllib.request.urlopen(url, body, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return 0, ""


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """`bulkhead serve` with the flags, or with `stock`, `bulkhead tritonserver` with them."""

    def __init__(
        self, *flags: object, stock: bool = False, env: Mapping[str, str] = {}, program: Sequence[str] = BULKHEAD
    ) -> None:
        ports = dict(zip(("http-port", "grpc-port", "metrics-port", "port"), free_ports(4), strict=True))
        self.url = f"127.0.0.1:{ports['grpc-port']}"
        self.http, self.gateway = (f"http://127.0.0.1:{ports[name]}" for name in ("http-port", "port"))
        self.metrics_address = f"127.0.0.1:{ports['metrics-port']}"
        self._metrics = f"http://{self.metrics_address}/metrics"
        self._ready = f"{self.http}/v2/health/ready" if stock else f"{self.gateway}/health"
        self._folder = tempfile.TemporaryDirectory(prefix="bed-")
        self.tmp, self._log = Path(self._folder.name, "tmp"), Path(self._folder.name, "log")
        self.tmp.mkdir()
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        addresses = [f"--{name}={port}" for name, port in ports.items() if name != "port" or not stock]
        with self._log.open("wb") as log:
            self.process = psutil.Popen(
                [*program, "tritonserver" if stock else "serve", *addresses, *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder.name,
                env={**os.environ, "TMPDIR": str(self.tmp), "PYTHONPATH": path, **env},
                start_new_session=True,
            )
        self.client = Client(self.url)

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended with status {self.process.returncode}:\n{self.log}")
        return http(self._ready)[0] == 200

    def wait_ready(self) -> Self:
        wait_until(self.is_ready, 600)
        return self

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the samples of bulkhead_NAME that have the labels."""
        samples = re.findall(rf"^bulkhead_{name}(\{{.*\}}) (\S+)$", http(self._metrics)[1], re.MULTILINE)
        values = [float(value) for found, value in samples if all(f'{k}="{v}"' in found for k, v in labels.items())]
        if not values:
            raise LookupError(f"no sample of bulkhead_{name} with {labels}")
        return sum(values)

    def wait_idle(self) -> None:
        wait_until(lambda: not any(map(self.metric, ("requests_running", "requests_waiting", "kv_blocks_used"))))

    def busy_seconds(self) -> float:
        """The processor time of all its processes so far."""
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def settle(self) -> None:
        """Waits until spare workers have been started and have done their imports."""

        def is_quiet() -> bool:
            before = self.busy_seconds()
            time.sleep(2)
            return abs(self.busy_seconds() - before) < 0.2

        time.sleep(4)
        wait_until(is_quiet)

    def worker(self, rank: int = 0) -> psutil.Process:
        return psutil.Process(int(wait_until(lambda: self.metric("worker_pid", rank=rank))))

    def processes(self, word: str = "") -> list[psutil.Process]:
        """The server and all under it; or those with the word in their command line."""
        found = []
        for process in (psutil.Process(self.process.pid), *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_running(process) and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def memory(self) -> int:
        """The summed PSS of its processes, in bytes."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def shared_memory(self) -> set[Path]:
        mapped = (Path(m.path) for process in self.processes("tritonserver") for m in process.memory_maps())
        return {path for path in mapped if path.is_relative_to("/dev/shm")}

    def close(self) -> None:
        self.client.close()
        if self.process.poll() is None:
            family = self.processes()
            self.process.send_signal(signal.SIGTERM)
            psutil.wait_procs([self.process], timeout=30)
            for process in filter(is_running, family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        try:
            return self.wait_ready()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
