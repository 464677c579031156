"""Matrix product: [rows, in] by weight [out, in] to [rows, out]. Quantised weights are widened anew in each call."""

import torch
from torch import Tensor

from bulkhead_kernels.ops import activation_dtype
from bulkhead_kernels.quantized import (
    LARGEST_STEP,
    MIXED_LIMIT,
    OCTET_BLOCK,
    ONE_SIGN_LIMIT,
    ROW_TOTAL,
    Coarse,
    Quantized,
)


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
            if weight.coarse:
                return _coarse_product(x, weight.dequantized(), self.bias, weight.coarse)
            weight = weight.dequantized().to(x.dtype)
        return torch.nn.functional.linear(x, weight, self.bias)

    def rows(self, ids: Tensor) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight[ids]


def _coarse_product(x: Tensor, weight: Tensor, bias: Tensor | None, coarse: Coarse) -> Tensor:
    if not coarse.apart:
        return torch.nn.functional.linear(_in_bytes(x * coarse.gains), weight, bias)
    lengths = x @ coarse.apart.direction[:, None]
    rest = _coarse_product(x - lengths * coarse.apart.direction, weight, bias, Coarse(coarse.gains))
    return rest + lengths * coarse.apart.response


def _in_bytes(x: Tensor) -> Tensor:
    octets = torch.nn.functional.pad(x, (0, -x.shape[1] % OCTET_BLOCK)).unflatten(1, (-1, 8, OCTET_BLOCK // 8))
    sizes, excess = octets.abs().sum(2, keepdim=True), octets.sum(2, keepdim=True).abs()
    needs = (sizes + excess) * torch.where(excess >= sizes, 0.5 / ONE_SIGN_LIMIT, 0.5 / MIXED_LIMIT)
    unit = sizes.sum((1, 3), keepdim=True) / ROW_TOTAL + needs.amax((1, 3), keepdim=True) / LARGEST_STEP + 1e-30
    step = (needs / unit + 0.501).round() * unit
    rounded: Tensor = (octets / step).round() * step
    return rounded.flatten(1)[:, : x.shape[1]]
