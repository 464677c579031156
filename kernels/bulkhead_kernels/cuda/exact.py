"""The GPU's ops for `deterministic`: a row is summed in one order, whatever else its step holds."""

from functools import partial

from bulkhead_kernels import cuda
from bulkhead_kernels.cuda import Norm, activate, log_probs, obstacle, sample

Attention = partial(cuda.Attention, exact=True)
Linear = partial(cuda.Linear, exact=True)

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "obstacle", "sample"]
