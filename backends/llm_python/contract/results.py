"""What the ensemble says in JSON: the output `details`, and the answers to probes."""

from typing import Literal

from msgspec import Struct

from llm_python.contract.jobs import FinishReason
from llm_python.contract.limits import Limits

PROBE_PARAMETER = "bulkhead_probe"
"""A request with this parameter passes through all three steps, and is answered with JSON in `details`."""

Probe = Literal["health", "info", "render", "tokenize"]
"""The parameter's value. The answers are `Health`, `Info`, and for the last two the request's prompt as a `Reading`."""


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


class Info(Struct, frozen=True):
    name: str
    model_id: str
    revision: str | None
    dtype: str
    device: str
    ranks: int
    pool_tokens: int
    limits: Limits
    sampling: dict[str, int | float]  # the options that the model's generation_config.json recommends
    chat_template: str
    markers: dict[str, int]  # the added tokens that the template uses


class Reading(Struct, frozen=True):
    """A prompt as the model would read it. `render` leaves out the tokens."""

    text: str
    ids: list[int] = []
    offsets: list[tuple[int, int]] = []  # in characters
