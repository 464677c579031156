"""One-way queues of typed messages between processes, over Unix sockets in private folders.

Between machines they use TCP, encrypted under a secret key. A peer that does not know it cannot even connect.
"""

import re
import tempfile
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import zmq

from llm_python.contract.errors import SetupError

Message = TypeVar("Message")
SECRET_VARIABLE = "BULKHEAD_WORKER_SECRET"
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
    ours = re.fullmatch(r"bulkhead-\w{8}", path.parent.name, re.ASCII)
    return bool(ours) and url == endpoint(Path(tempfile.gettempdir(), path.parent.name), name)


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def _open(kind: int, secret: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    if secret:
        socket.curve_secretkey, socket.curve_publickey = secret.encode(), zmq.curve_public(secret.encode())
        if kind == zmq.PULL:
            socket.curve_server = True
        else:
            socket.curve_serverkey = zmq.curve_public(secret.encode())
    socket.set_hwm(0)
    socket.linger = 0
    return socket


class Inbox(Generic[Message]):
    def __init__(self, url: str, kind: type[Message], secret: str = "") -> None:
        self.socket = _open(zmq.PULL, secret)
        self.socket.bind(url)
        self.url = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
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

    def __init__(self, url: str, secret: str = "", watched: bool = False) -> None:
        """A watched one pings its inbox. While there is no answer, `send` drops the message and returns False."""
        self._socket = _open(zmq.PUSH, secret)
        if watched:
            self._socket.immediate, self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = 1, 1000, 10_000
        self._socket.reconnect_ivl, self._socket.reconnect_ivl_max = 10, 200
        self._socket.connect(url)

    def send(self, message: object) -> bool:
        try:
            self._socket.send(msgspec.msgpack.encode(message), zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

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
