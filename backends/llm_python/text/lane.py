"""Prepares prompts in a child, which is replaced if it dies or passes its deadline. Run as a module, it is one."""

import contextlib
import resource
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from llm_python.contract import lifetime
from llm_python.contract.errors import BulkheadError, InvalidRequestError, from_wire
from llm_python.contract.limits import PREPARATION_SECONDS, Limits
from llm_python.contract.options import Options
from llm_python.contract.results import Probe
from llm_python.text.prompts import Prepared, Preparer

Rows = list[tuple[bytes, Options]]
_Row = tuple[bytes, str, tuple[bytes, ...]]
_CHILD_MEMORY = 4 * 2**30


class Lane:
    """For one thread, with which the child dies."""

    def __init__(self, folder: Path, chat_template: str | None, limits: Limits) -> None:
        self._greeting = msgspec.msgpack.encode((str(folder), chat_template, limits))
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._child and self._child.poll() is None:
            return self._child
        self.stop()
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                lifetime.python("llm_python.text.lane"), stdin=theirs.fileno(), start_new_session=True
            )
        self._link = Connection(ours.detach())
        self._link.send_bytes(self._greeting)
        return self._child

    def prepare(self, rows: Rows, probe: Probe | None = None) -> list[Prepared]:
        task = msgspec.msgpack.encode((probe, [(text, options.to_json(), options.image) for text, options in rows]))
        answer = self._ask(task) or self._ask(task)  # a first death may not be this request's doing
        if answer is None:
            raise InvalidRequestError(
                "preparing this prompt crashed the tokenizer, template, grammar or image decoder twice"
            )
        result: list[Prepared] | str = msgspec.msgpack.decode(answer, type=list[Prepared] | str)
        if isinstance(result, str):
            raise from_wire(result) or BulkheadError(result)
        return result

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._link.close()
            self._child = None

    def _ask(self, task: bytes) -> bytes | None:
        # Sending blocks too while the child does not read, so the deadline ends the child itself.
        deadline, began = threading.Timer(PREPARATION_SECONDS, self.start().kill), time.monotonic()
        deadline.start()
        try:
            self._link.send_bytes(task)
            return self._link.recv_bytes()
        except (OSError, EOFError):
            self.stop()
            if time.monotonic() - began < PREPARATION_SECONDS:
                return None
            raise InvalidRequestError(f"preparing the request passed the limit of {PREPARATION_SECONDS} s") from None
        finally:
            deadline.cancel()


def _serve(link: Connection) -> None:
    cap = min({_CHILD_MEMORY, *resource.getrlimit(resource.RLIMIT_DATA)} - {resource.RLIM_INFINITY})
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    folder, chat_template, limits = msgspec.msgpack.decode(link.recv_bytes(), type=tuple[str, str | None, Limits])
    preparer = Preparer(Path(folder), chat_template, limits)
    while True:
        probe, task = msgspec.msgpack.decode(link.recv_bytes(), type=tuple[Probe | None, list[_Row]])
        answer: list[Prepared] | str
        try:
            rows = [
                (text, Options.model_validate_json(options).model_copy(update={"image": images}))
                for text, options, images in task
            ]
            answer = [preparer.inspect(*row, probe) if probe else preparer.prepare(*row) for row in rows]
        except BulkheadError as error:
            answer = error.wire()
        link.send_bytes(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(sys.stdin.fileno()))
