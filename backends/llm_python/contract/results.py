"""What the ensemble says in JSON: the output `details`, and the answer to a health probe."""

from typing import Literal

from msgspec import Struct

from llm_python.contract.jobs import FinishReason

PROBE_PARAMETER = "bulkhead_probe"
"""A request with this parameter passes through all three steps, and is answered with `Health` in `details`."""


class TokenDetail(Struct, frozen=True, omit_defaults=True):
    """A generated token's text is what it adds to the answer; that of any other is how it reads alone."""

    id: int
    text: str = ""
    log_prob: float | None = None
    special: bool = False
    top: "list[TokenDetail]" = []


class Details(Struct, frozen=True, omit_defaults=True):
    """One sequence's part of a response."""

    tokens: list[TokenDetail]
    seed: int
    num_input_tokens: int
    num_output_tokens: int
    cached_tokens: int
    prompt: list[TokenDetail] = []
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class Health(Struct, frozen=True):
    state: Literal["loading", "ready", "recovering", "draining", "failed"]
    model: str
    cause: str = ""
