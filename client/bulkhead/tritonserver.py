"""Finds a tritonserver, and gives it Bulkhead's backend, this Python and safe defaults."""

import contextlib
import hashlib
import importlib.util
import os
import secrets
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bulkhead.repository import backend_entry_point
from llm_python.contract.errors import SetupError
from llm_python.contract.settings import cache_folder

LOOPBACK = "127.0.0.1"
_LOCKED_APIS = "shared-memory,model-repository,logging,trace"

# Each step's region of /dev/shm grows with its largest request and never shrinks. Reserving room at the start keeps one
# large request from starving the other two steps.
_REGION_BYTES = 16 * 2**20
_SHM_NEEDED = 3 * _REGION_BYTES + 2**20


@dataclass(frozen=True)
class Tritonserver:
    binary: Path
    embedded: bool

    @classmethod
    def find(cls) -> "Tritonserver":
        """An installed one is preferred: the embedded one is old enough to have published flaws."""
        if installed := shutil.which("tritonserver") or shutil.which("/opt/tritonserver/bin/tritonserver"):
            return cls(Path(installed).resolve(), embedded=False)
        wheel = importlib.util.find_spec("pytriton")
        if wheel is None or wheel.origin is None:
            raise SetupError("there is no tritonserver on PATH; install one, or run `pip install nvidia-pytriton`")
        return cls(Path(wheel.origin).parent / "tritonserver/bin/tritonserver", embedded=True)

    def command(self, arguments: Sequence[str]) -> list[str]:
        """The arguments, after a default for each flag that they do not set."""
        # Anyone on this machine can read a command line, but no header can carry a line break.
        key = f"{_LOCKED_APIS}:admin-key=no\n{secrets.token_hex(16)}"
        defaults = [
            f"--backend-directory={self._backend_directory()}",
            *(f"--{protocol}-address={LOOPBACK}" for protocol in ("http", "grpc", "metrics")),
            f"--http-restricted-api={key}",
            f"--grpc-restricted-protocol={key}",
            "--pinned-memory-pool-byte-size=0",
        ]
        given = {argument.partition("=")[0] for argument in arguments}
        unset = [default for default in defaults if default.partition("=")[0] not in given]
        return [str(self.binary), *unset, f"--backend-config=python,shm-default-byte-size={_REGION_BYTES}", *arguments]

    def environment(self) -> dict[str, str]:
        """Triton's Python stubs take their packages from the first Python on PATH."""
        environment = dict(os.environ)
        searched = {"PATH": [Path(sys.executable).parent]}
        if self.embedded:
            searched["LD_LIBRARY_PATH"] = [_libpython_folder(), self.binary.parents[3] / "nvidia_pytriton.libs"]
        for variable, folders in searched.items():
            environment[variable] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(variable)]))
        return environment

    def _backend_directory(self) -> Path:
        """The server's own backends, beside ours."""
        root, version = self.binary.parent.parent, sysconfig.get_python_version()
        links = {path.name: path for path in (root / "backends").glob("*") if path.name != "llm_python"}
        if "python" not in links:
            raise SetupError(f"{self.binary} has no Python backend in {root / 'backends'}")
        if self.embedded:
            stub = root / "python_backend_stubs" / version / "triton_python_backend_stub"
            links = {f"python/{path.name}": path for path in (*links["python"].glob("*.*"), stub)}
        folder = (
            cache_folder("backends") / hashlib.sha256(repr((links, backend_entry_point())).encode()).hexdigest()[:16]
        )
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "backends")
                (draft / "llm_python").mkdir(parents=True)
                (draft / "llm_python/model.py").write_text(backend_entry_point())
                for name, target in links.items():
                    (draft / name).parent.mkdir(exist_ok=True)
                    if self.embedded:  # Triton refuses a library that links out of its folder
                        shutil.copy(target, draft / name)
                    else:
                        (draft / name).symlink_to(target)
                with contextlib.suppress(OSError):  # another server was first
                    draft.rename(folder)
        return folder


def _libpython_folder() -> Path:
    library = f"libpython{sysconfig.get_python_version()}.so.1.0"
    for folder in (Path(sysconfig.get_config_var("LIBDIR")), Path(sys.base_prefix, "lib")):
        if (folder / library).exists():
            return folder
    raise SetupError(
        f"Triton's Python backend needs {library}, which this Python lacks; on Debian or Ubuntu install the package "
        f"libpython{sysconfig.get_python_version()}, or use a Python built with --enable-shared"
    )


def check_shared_memory(folder: Path = Path("/dev/shm")) -> None:
    free = shutil.disk_usage(folder).free
    if free < _SHM_NEEDED:
        raise SetupError(
            f"{folder} has {free // 2**20} MiB free, and Triton's Python backend needs {_SHM_NEEDED // 2**20}; "
            "give the container more with --shm-size, or remove what killed servers left there"
        )
