"""One sequence as the engine knows it: what to generate, and what came of it."""

from typing import Literal

from msgspec import Struct

from llm_python.contract.grammar import Grammar

FinishReason = Literal["length", "eos", "stop"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Options with every default resolved. The filters are off at the values given here."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    bad_word_ids: tuple[tuple[int, ...], ...] = ()
    log_probs: bool = False
    top_logprobs: int = 0
    watermark: bool = False


class ImageSpan(Struct, frozen=True):
    """The positions of a prompt that an image fills, and a digest of its file."""

    start: int
    end: int
    digest: bytes


class Job(Struct, frozen=True):
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    index: int = 0  # among the answers to one prompt
    resume_ids: list[int] = []
    min_tokens: int = 0
    eos_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()
    score_prompt: bool = False
    grammar: Grammar | None = None
    cache_salt: bytes = b""
    images: tuple[bytes, ...] = ()  # files, until rank 0 has decoded them and found their spans
    image_spans: tuple[ImageSpan, ...] = ()


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    log_prob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Update(Struct, array_like=True):
    """What a sequence has gained. The last three come with its first token."""

    sequence: int
    tokens: list[Token] = []
    finish: FinishReason | None = None
    error: str | None = None  # as `BulkheadError.wire` writes it
    cached_tokens: int | None = None
    prompt: list[Token] = []
    prefill_seconds: float = 0
