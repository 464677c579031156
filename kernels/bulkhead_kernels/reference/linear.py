"""Matrix product: [rows, in] by weight [out, in] to [rows, out]."""

import torch
from torch import Tensor

from bulkhead_kernels.ops import activation_dtype


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        dtype = activation_dtype(weight.dtype, weight.device)
        self.weight = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        self.bias = None if bias is None else bias.to(dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids]
