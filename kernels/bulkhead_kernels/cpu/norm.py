"""Residual addition and RMS or layer norm, fused, over float32 [rows, width]."""

import numpy as np
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import FEW, Array, floats, kernel, routine, signed
from bulkhead_kernels.cpu.pointer import Pointer, at
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.vector import LANES, fma, lane_sum, load, splat, store

_NO_DELTA = np.empty((0, 0), np.float32)


class Norm:
    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> None:
        self.constants = (floats(weight, len(weight)), floats(bias, len(weight)), float(eps), centered)

    def __call__(self, delta: Tensor | None, residual: Tensor) -> Tensor:
        sums = residual.numpy()
        out = output(*sums.shape)
        added = _NO_DELTA if delta is None else delta.numpy()
        launch(_norm, out.numpy(), added, sums, *self.constants)
        return out


@routine
def inverse_deviation(x: Pointer, width: int, mean: float, eps: float) -> np.float32:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        centered = load(x, i, width, mean) - mean
        squares = fma(centered, centered, squares)
    return np.float32(1 / np.sqrt(lane_sum(squares) / width + eps))


@routine
def _norm_row(row: int, out: Array, delta: Array, sums: Array, w: Array, b: Array, eps: float, centered: bool) -> None:
    width = len(w)
    x = at(sums, row * width)
    total = splat(0.0)
    for i in range(0, width, LANES):
        value = load(x, i, width, 0.0)
        if len(delta):
            value += load(at(delta, row * width), i, width, 0.0)
            store(x, i, width, value)
        total += value
    mean = lane_sum(total) / width if centered else 0.0
    scale = inverse_deviation(x, width, mean, eps)
    for i in range(0, width, LANES):
        normed = (load(x, i, width, 0.0) - mean) * scale
        result = fma(normed, load(at(w, 0), i, width, 0.0), load(at(b, 0), i, width, 0.0))
        store(at(out, row * width), i, width, result)


@kernel
def _norm(out: Array, delta: Array, sums: Array, w: Array, b: Array, eps: float, centered: bool) -> None:
    if sums.size < FEW:
        for row in range(len(sums)):
            _norm_row(row, out, delta, sums, w, b, eps, centered)
    else:
        for shared_row in prange(len(sums)):
            _norm_row(signed(shared_row), out, delta, sums, w, b, eps, centered)
