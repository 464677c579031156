"""The GPU's exact kernels, with a real fault on demand: write its name into the file that FAULT_FILE names.

It strikes once, a few draws later, so in mid-stream. On a CPU the two faults are an IndexError and a SIGSEGV.
"""

import itertools
import os
from pathlib import Path

import torch
import triton.language as tl
from torch import Tensor

from bulkhead_kernels.cuda import exact
from bulkhead_kernels.cuda.card import kernel
from bulkhead_kernels.cuda.exact import Attention, Linear, Norm, activate, log_probs
from bulkhead_kernels.ops import Draw
from testbed.interpreter import as_a_card

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]

_draws, _for_life = itertools.count(), as_a_card()
_for_life.__enter__()


@kernel()
def _write_far_away(target: tl.tensor, distance: tl.tensor) -> None:
    tl.store(target + distance, 0.0)


def sample(logits: Tensor, vocabulary: int, draw: Draw) -> Tensor:
    file = Path(os.environ["FAULT_FILE"])
    if file.exists() and next(_draws) == 3:
        fault = file.read_text()
        file.unlink()
        if fault == "device-side assert":
            logits[torch.full((1,), len(logits), device=logits.device)] = 0
        else:
            _write_far_away[(1,)](logits, 2**50)
    return exact.sample(logits, vocabulary, draw)
