"""The ops as Numba kernels. Each output is summed in one fixed order, whatever the batch and the number of threads."""

from bulkhead_kernels.cpu.activation import activate
from bulkhead_kernels.cpu.attention import Attention
from bulkhead_kernels.cpu.cores import Governor as Governor
from bulkhead_kernels.cpu.linear import Linear
from bulkhead_kernels.cpu.linear import projection as projection
from bulkhead_kernels.cpu.norm import Norm
from bulkhead_kernels.cpu.sampling import sample
from bulkhead_kernels.cpu.scoring import log_probs
from bulkhead_kernels.cpu.tape import record as record

# Without `projection` and `record`, which would bypass a module that wraps these.
__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]
