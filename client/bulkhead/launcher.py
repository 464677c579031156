"""`bulkhead serve`: runs tritonserver and the gateway, and restarts tritonserver when it or a stub is lost."""

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from bulkhead.async_client import AsyncClient
from bulkhead.gateway.app import create_app
from bulkhead.gateway.server import configure, listen
from bulkhead.gateway.upstream import Upstream
from bulkhead.process import ServerProcess, Signals
from bulkhead.repository import repository_files, write_files
from bulkhead.screen import Screen
from bulkhead.tritonserver import LOOPBACK, Tritonserver, check_shared_memory
from llm_python.contract.errors import BulkheadError, SetupError
from llm_python.contract.resolver import read_resolution, start_resolver
from llm_python.contract.results import Health
from llm_python.contract.settings import VARIABLES, Settings

_UNANSWERED_PROBES = 6
_PROBE_SECONDS = 10
_FAILED_STARTS = 4


class _Gateway(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the launcher's."""
        yield


class Launcher:
    def __init__(self, settings: Settings, screen: Screen) -> None:
        self._settings, self._screen = settings, screen
        self._server = Tritonserver.find()
        # The embedded server has published flaws, and none knows the API key: then its own ports stay on loopback.
        # Only the gateway is offered on IPv6.
        private = self._server.embedded or settings.api_key or ":" in settings.hostname
        self._address = LOOPBACK if private else settings.hostname
        self._local = LOOPBACK if self._address == "0.0.0.0" else self._address
        self._client = AsyncClient(f"{self._local}:{settings.grpc_port}")
        self._name = settings.served_model_name or settings.model_id
        self._phase: Health | None = Health("loading", self._name)  # None while tritonserver speaks for itself
        self._served = False

    async def run(self) -> None:
        settings, self._signals = self._settings, Signals()
        check_shared_memory()
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(listen(settings.hostname, settings.port, "port"))
            with contextlib.ExitStack() as tried:
                for setting in ("http_port", "grpc_port", "metrics_port"):
                    tried.enter_context(listen(self._address, getattr(settings, setting), setting))
            metrics = f"http://{self._local}:{settings.metrics_port}/metrics"
            app = create_app(settings, [Upstream(self._client, self._health)], metrics, self._screen.notice)
            gateway = _Gateway(configure(app, timeout_graceful_shutdown=1))
            serving = asyncio.create_task(gateway.serve([listener]))
            try:
                repository = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bulkhead-")))
                write_files(repository, repository_files(settings))
                if await self._fetch_model():
                    await self._keep_serving(repository)
            finally:
                self._screen.close()
                gateway.should_exit = True
                await serving
                await self._client.close()

    async def _health(self) -> Health:
        try:
            return self._phase or await self._client.health()
        except BulkheadError as error:
            return Health("recovering", self._name, str(error))

    async def _fetch_model(self) -> bool:
        """False if it was interrupted."""
        self._screen.notice(f"preparing {self._settings.model_id}")
        with start_resolver(self._settings, refresh=True) as child:
            while child.poll() is None:
                if self._signals.count:
                    child.kill()
                    return False
                await asyncio.sleep(0.02)
            read_resolution(child)
        return True

    async def _keep_serving(self, repository: Path) -> None:
        failed_starts = 0
        while not self._signals.count:
            self._screen.progress("starting tritonserver")
            self._screen.error = None
            # The settings are all in model.json by now, where a variable would override a flag.
            process = ServerProcess(self._server, self._arguments(repository), self._screen.read, hidden=VARIABLES)
            try:
                fault = await self._until_ready(process)
                failed_starts = failed_starts + 1 if fault else 0
                if not fault and not self._signals.count:
                    self._screen.show_summary(self._addresses())
                    fault = await self._watch(process)
                    if not fault:
                        self._phase = Health("draining", self._name)
                        self._screen.notice("stopping once open streams have ended; a second signal stops at once")
                        await process.stop(self._signals)
            finally:
                await asyncio.to_thread(process.kill)
            if (
                fault
                and failed_starts
                and (failed_starts == _FAILED_STARTS or (self._screen.error and not self._served))
            ):
                raise SetupError(self._screen.failure(fault))
            if fault:
                self._screen.notice(f"restarting tritonserver, because {self._screen.error or fault}")
                self._phase = Health("recovering", self._name, fault)

    async def _until_ready(self, process: ServerProcess) -> str | None:
        while not self._signals.count:
            if fault := process.fault(loaded=False):
                return fault
            with contextlib.suppress(BulkheadError):
                await self._client.health(1)
                process.note_stubs()
                self._phase, self._served = None, True
                break
            await asyncio.sleep(0.05)
        return None

    async def _watch(self, process: ServerProcess) -> str | None:
        """Returns the fault that calls for a restart, or None for a signal."""
        probing = asyncio.create_task(self._until_unanswered())
        try:
            while not self._signals.count:
                if fault := process.fault(loaded=True):
                    return fault
                if probing.done():
                    return probing.result()
                await asyncio.sleep(0.25)
            return None
        finally:
            probing.cancel()

    async def _until_unanswered(self) -> str:
        failures = 0
        while True:
            await asyncio.sleep(_PROBE_SECONDS / 2)
            try:
                await self._client.health(_PROBE_SECONDS)
                failures = 0
            except BulkheadError as error:
                failures += 1
                if failures == _UNANSWERED_PROBES:
                    return str(error)

    def _arguments(self, repository: Path) -> list[str]:
        settings = self._settings
        ports = {"http": settings.http_port, "grpc": settings.grpc_port, "metrics": settings.metrics_port}
        return [
            f"--model-repository={repository}",
            "--disable-auto-complete-config",
            *(f"--{protocol}-address={self._address}" for protocol in ports),
            *(f"--{protocol}-port={port}" for protocol, port in ports.items()),
        ]

    def _addresses(self) -> dict[str, str]:
        settings = self._settings
        return {
            "gRPC": f"{self._address}:{settings.grpc_port}",
            "HTTP": f"http://{self._address}:{settings.http_port}/v2/models/ensemble/generate",
            "metrics": f"http://{self._address}:{settings.metrics_port}/metrics",
            "gateway": f"http://{settings.hostname}:{settings.port} (OpenAI, TGI, SGLang; see /docs)",
        }
