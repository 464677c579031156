"""How the launcher lets open streams end before it signals tritonserver, which would cut them off.

They share a file. The launcher writes to it to ask for a drain, and each LLM holds a shared lock on it while it has
open streams, so a dead one holds nothing up.
"""

import fcntl
import os
from pathlib import Path

from llm_python.contract.errors import UnavailableError

VARIABLE = "BULKHEAD_DRAIN_FILE"


def drained(path: Path) -> bool:
    """Asks for a drain, and says whether it is over."""
    with path.open("ab") as file:
        file.truncate(1)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


class DrainLock:
    """An LLM's side. Under a tritonserver that Bulkhead did not start, it does nothing."""

    def __init__(self) -> None:
        self._file = os.open(os.environ[VARIABLE], os.O_RDONLY | os.O_CREAT) if VARIABLE in os.environ else None
        self._held = False

    def enter(self) -> None:
        """Called for each new stream."""
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_SH)
            self._held = True
            if os.fstat(self._file).st_size:
                raise UnavailableError("the server is shutting down")

    def release(self) -> None:
        """Called when no stream is open."""
        if self._file is not None and self._held:
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._held = False
