"""The ops as Numba kernels. Each output is summed in one fixed order, whatever the batch and the number of threads."""

from bulkhead_kernels.cpu.activation import activate
from bulkhead_kernels.cpu.attention import Attention
from bulkhead_kernels.cpu.cores import Governor
from bulkhead_kernels.cpu.linear import Linear, projection
from bulkhead_kernels.cpu.norm import Norm
from bulkhead_kernels.cpu.sampling import sample
from bulkhead_kernels.cpu.scoring import log_probs
from bulkhead_kernels.cpu.tape import record as record
from bulkhead_kernels.ops import Extras

EXTRAS = Extras(projection, coarse=True, make_governor=Governor)

# Without EXTRAS and `record`, which would bypass a module that wraps these.
__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]
