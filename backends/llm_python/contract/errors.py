"""The errors that users see. Triton carries only a string, so a message starts with its kind in brackets."""

import re
import reprlib
from collections.abc import Mapping
from typing import ClassVar, Self

import pydantic


class BulkheadError(Exception):
    kind: ClassVar[str] = "internal"

    def wire(self) -> str:
        """The message as Triton can carry it: a NUL would cut it short, and a lone surrogate would raise."""
        return f"[{self.kind}] " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(self))

    def in_terms_of(self, names: Mapping[str, str]) -> Self:
        """Names the field at fault as a client of another server does. `names` maps its names to ours."""
        theirs = {ours: name for name, ours in names.items()}
        self.args = (re.sub(r"(?:^|(?<=; ))\w+", lambda word: theirs.get(word[0], word[0]), str(self)),)
        return self


class InvalidRequestError(BulkheadError):
    """The request can never succeed as it is."""

    kind = "validation"


class OverloadedError(BulkheadError):
    """The server is full. The same request may succeed later."""

    kind = "overloaded"


class GenerationError(BulkheadError):
    """The model failed on this request."""

    kind = "generation"


class UnavailableError(BulkheadError):
    """The server cannot be reached, or has no working model."""

    kind = "unavailable"


class SetupError(BulkheadError):
    """The settings, the model or the machine do not allow a start."""

    kind = "setup"


_KINDS = {error.kind: error for error in BulkheadError.__subclasses__()} | {BulkheadError.kind: BulkheadError}
_WIRE = re.compile(rf"\[({'|'.join(_KINDS)})\] (.*)", re.DOTALL)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def from_wire(message: str) -> BulkheadError | None:
    """The error that a message stands for, whatever Triton put before it; None if it is not one of ours."""
    found = _WIRE.search(message)
    return _KINDS[found[1]](found[2]) if found else None


def quote(value: object) -> str:
    """A user's value, escaped and cut to a length that suits a message."""
    return _BRIEF.repr(value)


def explain(error: pydantic.ValidationError, noun: str) -> str:
    """Names the first few fields that failed, each with its value and its limit."""
    lines = []
    for problem in error.errors()[:3]:
        field = ".".join(str(part)[:80] for part in problem["loc"])
        rule = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
        if problem["type"] == "extra_forbidden":
            lines.append(f"unknown {noun} {quote(field)}")
        elif field:
            lines.append(f"{field} is {quote(problem['input'])}: {rule[:1].lower()}{rule[1:]}")
        else:
            lines.append(rule)
    return "; ".join(lines)
