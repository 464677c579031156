"""What the supervisor and its Ray driver say to each other. A ticket numbers one group's placement."""

from msgspec import Struct

from llm_python.contract.messages import Setup


class Place(Struct, frozen=True, tag=True):
    ticket: int
    supervisor: str
    secret: str


class Remove(Struct, frozen=True, tag=True):
    ticket: int


class Wish(Struct, frozen=True):
    body: Place | Remove


class Connected(Struct, frozen=True, tag=True):
    address: str  # this machine's, as the cluster knows it


class Placed(Struct, frozen=True, tag=True):
    ticket: int
    seats: list[tuple[int, str, Setup]]  # each rank's process id, its inbox, and its machine's setup
    store: str


class Unplaced(Struct, frozen=True, tag=True):
    ticket: int
    cause: str
    refused: bool = False  # for a reason that trying again will not cure


class Ended(Struct, frozen=True, tag=True):
    ticket: int
    rank: int
    cause: str


class News(Struct, frozen=True):
    body: Connected | Placed | Unplaced | Ended
