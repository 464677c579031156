"""The lines that the backend writes to tritonserver's log. People can read them, and so can the launcher."""

import contextlib
import os
import re
from typing import Literal, cast

Kind = Literal["progress", "summary", "notice", "error"]
_LINE = re.compile(r"\[bulkhead\] (progress|summary|notice|error): (.*)")


def announce(kind: Kind, text: str) -> None:
    """One write, so that lines from several processes never mix. Never pass it a request's text."""
    with contextlib.suppress(OSError):  # nobody reads the log any more
        os.write(2, f"[bulkhead] {kind}: {' '.join(text.split())}\n".encode(errors="backslashreplace"))


def parse_event(line: str) -> tuple[Kind, str] | None:
    found = _LINE.match(line)
    return (cast(Kind, found[1]), found[2]) if found else None
