"""One-way queues of typed messages between processes, over Unix sockets in private folders."""

import tempfile
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import zmq

from llm_python.contract.errors import SetupError

Message = TypeVar("Message")
_LONGEST_FOLDER = 90  # a socket's whole path has 107 bytes


def private_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="bulkhead-"))
    if len(bytes(folder)) > _LONGEST_FOLDER:
        folder.rmdir()
        raise SetupError(f"the path {folder} is too long to hold sockets; set TMPDIR to a shorter one")
    return folder


def endpoint(folder: Path, name: str) -> str:
    return f"ipc://{folder / name}"


def is_private(url: str, name: str) -> bool:
    """Whether a URL that came in a tensor names one of our own sockets. No request may point us anywhere else."""
    path = Path(url.removeprefix("ipc://"))
    return url == endpoint(Path(tempfile.gettempdir(), path.parent.name), name) and path.parent.match("bulkhead-*")


def _open(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)
    socket.linger = 0
    return socket


class Inbox(Generic[Message]):
    def __init__(self, url: str, kind: type[Message]) -> None:
        self.url = url
        self.socket = _open(zmq.PULL)
        self.socket.bind(url)
        self._decoder = msgspec.msgpack.Decoder(kind)

    def take(self) -> Message:
        """Waits for the next message."""
        return self._decoder.decode(self.socket.recv())

    def drain(self) -> list[Message]:
        """All that has arrived."""
        messages = []
        while self.socket.getsockopt(zmq.EVENTS):
            messages.append(self.take())
        return messages

    def close(self) -> None:
        self.socket.close()


class Outbox:
    """Never blocks: messages wait until the inbox exists."""

    def __init__(self, url: str) -> None:
        self._socket = _open(zmq.PUSH)
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = 10, 200
        self._socket.connect(url)

    def send(self, message: object) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def close(self) -> None:
        self._socket.close()


class ReturnPaths:
    """Outboxes to the steps that requests name. A reload brings a new one, so only the latest few are kept."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._outboxes: dict[str, Outbox] = {}

    def send(self, url: str, message: object) -> None:
        if url not in self._outboxes:
            if not is_private(url, self._name):
                return
            if len(self._outboxes) == 8:
                self._outboxes.pop(next(iter(self._outboxes))).close()
            self._outboxes[url] = Outbox(url)
        self._outboxes[url].send(message)
