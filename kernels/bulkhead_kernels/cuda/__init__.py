"""The ops as kernels in the Triton language. None reads a device value on the host, so a CUDA graph can replay them.

Activations have the weights' dtype. Work is divided by the size of the batch, so results may differ by rounding under
load; those of `bulkhead_kernels.cuda.exact` do not.
"""

from bulkhead_kernels.cuda.activation import activate
from bulkhead_kernels.cuda.attention import Attention
from bulkhead_kernels.cuda.card import obstacle
from bulkhead_kernels.cuda.linear import Linear
from bulkhead_kernels.cuda.norm import Norm
from bulkhead_kernels.cuda.sampling import sample
from bulkhead_kernels.cuda.scoring import log_probs

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "obstacle", "sample"]
