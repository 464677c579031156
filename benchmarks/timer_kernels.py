"""The CPU's kernels, with each step held back until its tick, as if a GPU were computing it."""

import time

from torch import Tensor

from bulkhead_kernels import cpu
from bulkhead_kernels.cpu import Attention, Linear, Norm, activate, log_probs
from bulkhead_kernels.ops import Draw

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]

STREAMS, TOKENS_PER_SECOND = 256, 20_000
_due = 0.0


def sample(logits: Tensor, vocabulary: int, draw: Draw) -> Tensor:
    """A tick that the host misses is lost."""
    global _due
    now = time.monotonic()
    _due = max(_due + STREAMS / TOKENS_PER_SECOND, now)
    time.sleep(_due - now)
    return cpu.sample(logits, vocabulary, draw)
