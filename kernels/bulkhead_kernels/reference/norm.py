"""Residual addition and RMS or layer norm over [rows, width], computed in float32."""

import torch
from torch import Tensor


class Norm:
    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> None:
        self.weight = weight.to(torch.float32, copy=True)
        self.bias = 0.0 if bias is None else bias.to(torch.float32, copy=True)
        self.eps = eps
        self.centered = centered

    def __call__(self, delta: Tensor | None, residual: Tensor) -> Tensor:
        if delta is not None:
            residual += delta
        x = residual.float()
        if self.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return (x * self.weight + self.bias).to(residual.dtype)
