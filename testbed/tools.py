"""Other projects' tools that tests drive. They pin libraries that clash with ours, so each gets an environment."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import venv
from collections.abc import Sequence
from pathlib import Path

TOOLS = Path(os.environ.get("BULKHEAD_TEST_TOOLS") or Path(__file__).parent.parent / ".tools")


def environment(name: str, *installs: Sequence[str]) -> Path:
    """A virtual environment, made once, in which `pip install` has run with each list of arguments."""
    folder = TOOLS / f"{name}-{hashlib.sha256(repr(installs).encode()).hexdigest()[:8]}"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            venv.create(folder, with_pip=True, symlinks=True)
            for arguments in installs:
                subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", *arguments], check=True)
            (folder / "complete").touch()
    return folder
