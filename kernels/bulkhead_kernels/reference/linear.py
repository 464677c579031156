"""Matrix product: [rows, in] by weight [out, in] to [rows, out]. Quantised weights are widened anew in each call."""

import torch
from torch import Tensor

from bulkhead_kernels.ops import activation_dtype
from bulkhead_kernels.quantized import QUAD_BLOCK, QUAD_LIMIT, ROW_TOTAL, Quantized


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
            x = _coarse(x) if weight.coarse else x
            weight = weight.dequantized().to(x.dtype)
        return torch.nn.functional.linear(x, weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight[ids]


def _coarse(x: Tensor) -> Tensor:
    unit = x.abs().sum(1)[:, None, None, None] / ROW_TOTAL + 1e-30
    quads = torch.nn.functional.pad(x, (0, -x.shape[1] % QUAD_BLOCK)).unflatten(1, (-1, 4, QUAD_BLOCK // 4)) / unit
    reach = (quads.abs().sum(2, keepdim=True) + quads.sum(2, keepdim=True).abs()) / 2
    step = (reach / QUAD_LIMIT + 0.501).round()
    rounded: Tensor = (quads / step).round() * step * unit
    return rounded.flatten(1)[:, : x.shape[1]]
