"""What the three steps pass each other, in tensors and over their side channels."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from llm_python.contract.jobs import Update
from llm_python.contract.results import Probe

OCCUPANCY_SOCKET, SIDE_SOCKET = "occupancy", "side"


class Ticket(Struct, frozen=True):
    """From preprocessing. Its presence tells the LLM to answer in chunks, for postprocessing."""

    echoes: list[str] = []
    occupancy_url: str = ""
    serial: int = 0
    probe: Probe | None = None
    reply: bytes = b""  # to the probe, if preprocessing could give it


class Occupancy(Struct, frozen=True):
    """Back to preprocessing, so that it can refuse overload: what is open, and the last ticket that this counts."""

    sequences: int
    serial: int


class Row(Struct, frozen=True):
    """One prompt of a request. Postprocessing cannot take a tensor from before the LLM, so this passes through it."""

    options: str
    echo: str
    prompt_length: int
    first_id: int
    last_ids: list[int]
    seed: int
    hurried: bool = True  # whether its tokens are wanted before the end: to be streamed, or searched for stops
    traceparent: str | None = None


class Chunk(Struct, frozen=True, omit_defaults=True):
    """To postprocessing. One with no updates is a heartbeat, which lets it see a cancellation."""

    key: int = 0
    side_url: str = ""
    rows: list[Row] = []  # in a stream's first chunk
    updates: list[Update] = []  # sequences are numbered from 0, row by row
    reply: bytes = b""  # to a probe

    def to_tensor(self) -> dict[str, NDArray[Any]]:
        return {"chunk": np.frombuffer(msgspec.msgpack.encode(self), np.uint8)[None]}


class Receipt(Struct, frozen=True, array_like=True):
    """Back to the LLM: a chunk has been handled."""

    key: int
    stopped: list[int] = []  # sequences that hit a stop string
    abandoned: bool = False  # nobody listens any more


def strings(values: list[str] | list[bytes]) -> NDArray[Any]:
    return np.array([value.encode() if isinstance(value, str) else value for value in values], dtype=object)
