"""Matrix product: [rows, in] by weight [out, in] to [rows, out]. Quantised weights are widened anew in each call."""

import torch
from torch import Tensor

from bulkhead_kernels.ops import activation_dtype
from bulkhead_kernels.quantized import Quantized


class Linear:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None) -> None:
        if isinstance(weight, Quantized):
            dtype = activation_dtype(weight.dtype, weight.codes.device)
            held = [weight.codes, weight.scales, weight.zeros, weight.order]
        else:
            dtype = activation_dtype(weight.dtype, weight.device)
            weight = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
            held = [weight]
        self.weight = weight
        self.weight_bytes = sum(tensor.nbytes for tensor in held if tensor is not None)
        self.bias = None if bias is None else bias.to(dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, Quantized):
            x = x if weight.order is None else x[:, weight.order]
            weight = weight.dequantized().to(x.dtype)
        return torch.nn.functional.linear(x, weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight[ids]
