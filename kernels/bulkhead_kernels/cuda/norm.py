"""Residual addition and RMS or layer norm over [rows, width], in one pass. A program holds one row."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, padded


class Norm:
    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> None:
        self.weight = weight.to(torch.float32, copy=True)
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)
        self.eps, self.centered = float(eps), centered

    def __call__(self, delta: Tensor | None, residual: Tensor) -> Tensor:
        rows, width = residual.shape
        out, tile = torch.empty_like(residual), padded(width)
        warps = min(max(tile // 512, 1), 16)
        _norm[(rows,)](
            out, delta, residual, self.weight, self.bias, width, self.eps, self.centered, tile, num_warps=warps
        )
        return out


@kernel()
def _norm(
    out: tensor, delta: tensor, residual: tensor, weight: tensor, bias: tensor, width: tensor, eps: tensor,
    CENTERED: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, TILE)
    inside = columns < width
    places = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(residual + places, inside, 0.0)
    if delta is not None:
        x = (x.to(tl.float32) + tl.load(delta + places, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + places, x, inside)
    x = x.to(tl.float32)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    tl.store(out + places, x, inside)
