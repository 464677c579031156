"""Every op in plain torch, for any device: the twins that tuned kernels are tested against and replaced by."""

from bulkhead_kernels.reference.activation import activate
from bulkhead_kernels.reference.attention import Attention
from bulkhead_kernels.reference.linear import Linear
from bulkhead_kernels.reference.norm import Norm
from bulkhead_kernels.reference.sampling import sample
from bulkhead_kernels.reference.scoring import log_probs

__all__ = ["Attention", "Linear", "Norm", "activate", "log_probs", "sample"]
