"""The ops as Numba kernels. Each output is summed in one fixed order, whatever the batch and the number of threads."""

from bulkhead_kernels.cpu.activation import activate
from bulkhead_kernels.cpu.attention import Attention
from bulkhead_kernels.cpu.linear import Linear
from bulkhead_kernels.cpu.norm import Norm
from bulkhead_kernels.cpu.sampling import sample
from bulkhead_kernels.cpu.scoring import log_probs
from bulkhead_kernels.cpu.tape import record as record  # not in __all__: a module that wraps ops would be bypassed

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]
