"""Tries the tuned kernels in a process that may be lost, and remembers a clean pass."""

import hashlib
import importlib.util
import subprocess
import threading
from importlib import metadata
from pathlib import Path

import msgspec

from llm_python.contract import lifetime
from llm_python.contract.errors import SetupError
from llm_python.contract.events import announce
from llm_python.contract.messages import Setup, Verdict
from llm_python.contract.settings import Settings, cache_folder
from llm_python.supervisor import machine
from llm_python.supervisor.setup import REFERENCE_KERNELS, worker_environment


def tried(setup: Setup, settings: Settings, remember: bool = True) -> tuple[Setup, dict[str, str]]:
    """The setup with its failing ops replaced, and why each is."""
    failures = failed_ops(setup, 4 * settings.step_timeout, remember)
    for op, cause in failures.items():
        announce("notice", f"the {op} kernel is replaced by the reference: {cause}")
        if settings.deterministic:
            raise SetupError(f"deterministic is set, but the {op} kernel cannot be used: {cause}")
    return msgspec.structs.replace(setup, replaced_ops=tuple(failures)), failures


def failed_ops(setup: Setup, seconds_per_op: float, remember: bool = True) -> dict[str, str]:
    """The ops that the reference must stand in for, each with the reason."""
    passed = cache_folder("passes") / _fingerprint(setup)
    if setup.kernels == REFERENCE_KERNELS or (remember and passed.exists()):
        return {}
    outcomes: dict[str, str] = {}
    while not _try_remaining(setup, seconds_per_op, outcomes):
        pass
    failures = {op: cause for op, cause in outcomes.items() if cause}
    if failures:
        passed.unlink(missing_ok=True)
    else:
        passed.touch()
    return failures


def _try_remaining(setup: Setup, seconds: float, outcomes: dict[str, str]) -> bool:
    """Adds to the outcomes; False if an op took the process with it."""
    command = lifetime.python("llm_python.worker.trial", msgspec.json.encode(setup).decode(), *outcomes)
    current, overdue = None, threading.Event()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=worker_environment(setup), start_new_session=True
    ) as child:
        assert child.stdout

        def give_up() -> None:
            overdue.set()
            child.kill()

        while True:
            deadline = threading.Timer(seconds if current else max(seconds, 600), give_up)
            deadline.start()
            line = child.stdout.readline()
            deadline.cancel()
            if not line:
                break
            verdict = msgspec.json.decode(line, type=Verdict)
            if verdict.outcome == "refused":
                raise SetupError(verdict.cause)
            current = verdict.op if verdict.outcome == "trying" else None
            if current:
                announce("progress", f"compiling and checking kernels: {current}")
            else:
                outcomes[verdict.op] = verdict.cause
    if child.returncode == 0:
        return True
    ending = f"hung for {seconds:g} s" if overdue.is_set() else lifetime.describe_exit(child.returncode)
    if current is None:
        raise SetupError(f"the process that checks the kernels {ending}; its output is in the log")
    outcomes[current] = f"its trial {ending}"
    return False


def _fingerprint(setup: Setup) -> str:
    sources: list[Path] = []
    for package in {"bulkhead_kernels", setup.kernels.partition(".")[0]}:
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            origin = Path(spec.origin)
            sources += origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]
    versions = [metadata.version(name) for name in ("torch", "numba", "numpy")]
    model = (setup.record, setup.device, setup.gpu_ids, setup.dtype, setup.quantize, setup.kernels)
    code = [path.read_bytes() for path in sorted(sources)]
    return hashlib.sha256(repr((machine.identity(), versions, model, code)).encode()).hexdigest()[:32]
