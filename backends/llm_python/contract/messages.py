"""What the supervisor and its workers say to each other."""

from typing import Literal

from msgspec import Struct

from llm_python.contract.jobs import Job, Update

Device = Literal["cpu", "cuda"]
BEAT_SECONDS = 0.5
PROGRESS_TOKENS = 4
"""That clear a sequence of a worker's death. Each restart gives one to a sequence that only kills when it decodes."""


class Setup(Struct, frozen=True):
    """All that a worker needs to know of the model and the machine. It is decided once, at the start."""

    record: str
    device: Device
    gpu_ids: tuple[int, ...]
    ranks: int
    dtype: str
    kernels: str
    vocabulary: int
    context: int
    needed_tokens: int  # the least that the KV pool must hold
    pool_tokens: int | None
    step_tokens: int
    prefix_caching: bool
    cuda_memory_fraction: float
    host_memory: int
    sequences: int  # the most that are open at once
    deterministic: bool
    replaced_ops: tuple[str, ...] = ()
    quantize: Literal["int8", "fp8"] | None = None
    replicas: int = 1
    threads: int = 1
    speculate: int = 0

    @property
    def exact(self) -> bool:
        """Whether sums keep one order under any load. On a CPU that costs next to nothing."""
        return self.deterministic or self.device == "cpu"


class Assign(Struct, frozen=True, tag=True):
    setup: Setup
    rank: int
    inboxes: list[str]  # of every rank
    store: str  # where the ranks meet


class Submit(Struct, frozen=True, tag=True):
    sequence: int
    job: Job


class Cancel(Struct, frozen=True, tag=True):
    sequence: int


class Plan(Struct, frozen=True, tag=True):
    """One step, as rank 0 tells it to the others. Sequence s brings counts[s] tokens, from position positions[s]."""

    tokens: list[int]  # ~n stands for the n-th token that the step before is sampling
    positions: list[int]
    counts: list[int]
    block_tables: list[bytes]  # int32
    sampled_rows: list[int]
    scored_rows: list[int]  # prompt rows whose log probabilities are wanted
    image_rows: list[int] = []  # those whose embeddings rank 0 will broadcast


class Beat(Struct, frozen=True, tag=True):
    stalled_seconds: float
    loaded: float  # the share of the weights


class Ready(Struct, frozen=True, tag=True):
    device_name: str
    dtype: str
    pool_blocks: int
    pool_tokens: int
    pool_bytes: int


class Refused(Struct, frozen=True, tag=True):
    """The worker cannot start, for a reason that it can name."""

    cause: str


class Load(Struct, frozen=True, array_like=True):
    running: int = 0
    blocks_used: int = 0
    preemptions: int = 0  # this and the next two are since the last report
    drafted: int = 0
    accepted: int = 0


class Stepped(Struct, frozen=True, tag=True):
    updates: list[Update]
    load: Load


class Order(Struct, frozen=True, array_like=True):
    """To a worker. The epoch numbers the group, so that nothing from a replaced one is heeded."""

    epoch: int
    body: Assign | Submit | Cancel | Plan


class Report(Struct, frozen=True, array_like=True):
    """From a worker."""

    epoch: int
    rank: int
    body: Beat | Ready | Refused | Stepped


class Verdict(Struct, frozen=True):
    """One line from the kernel trial: an op is about to be tried, or has been."""

    op: str
    outcome: Literal["trying", "tried", "refused"]
    cause: str = ""
