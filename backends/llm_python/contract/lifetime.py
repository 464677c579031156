"""Starts children that cannot outlive their parent. Run as a script, it is the first thing that such a child does."""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def bound(command: Sequence[str], death: signal.Signals = signal.SIGKILL) -> list[str]:
    """The command, made to get `death` when the *thread* that starts it ends."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(death.value), *command]


def python(module: str, *arguments: str) -> list[str]:
    """A bound command that runs a module, with nothing imported from the working directory."""
    return bound([sys.executable, "-P", "-m", module, *arguments])


def describe_exit(code: int) -> str:
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was ended by {name}" if code < 0 else f"exited with status {code}"


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(sys.argv[2]))
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[3], sys.argv[3:])
