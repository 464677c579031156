"""Matrix product in 16-bit fixed point, which x86 multiplies half as fast again as floats.

Each slice of a row, of weights and of x alike, is held as int16 multiples of a unit of its own. For bfloat16 weights
that is a power of two, so all but their smallest are kept exactly. Sums are exact, and a result errs about as much as
it would if x were rounded to float16.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import FEW, PANEL, Array, kernel, routine, signed, thread_count
from bulkhead_kernels.cpu.panels import multiply_share, pack
from bulkhead_kernels.cpu.pointer import at
from bulkhead_kernels.cpu.tape import launch
from bulkhead_kernels.cpu.turns import RUN
from bulkhead_kernels.cpu.vector import round_to, unit_of

_LONGEST_SLICE = 192
_LENGTHS = {torch.bfloat16: (32700.0, 65000.0), torch.float16: (46200.0, 46200.0)}
"""The most units in the Euclidean length of a slice of weights, and of x. Their product, a sum's bound, fits int32."""


class FixedPanels:
    def __init__(self, weight: Tensor) -> None:
        outputs, depth = weight.shape
        (length, self.x_length), whole_bits = _LENGTHS[weight.dtype], weight.dtype == torch.bfloat16
        slices = -(-depth // _LONGEST_SLICE)
        self.slice = -(-depth // (slices * RUN)) * RUN
        codes = np.zeros((outputs, depth + -depth % RUN), np.int16)
        units = np.zeros((outputs + -outputs % PANEL, -(-depth // self.slice)), np.float32)
        for row in range(0, outputs, 256):
            floats = weight[row : row + 256].float().contiguous().numpy()
            _round_weights(codes[row:], units[row:], floats, self.slice, length, whole_bits)
        runs, places = pack(torch.from_numpy(codes).view(torch.int32), RUN // 2)
        self.runs, self.places = runs.view(np.int16), places
        self.scales = units.reshape(-1, PANEL, units.shape[1]).transpose(0, 2, 1).copy()
        self.nbytes = self.runs.nbytes + self.scales.nbytes

    def multiply(self, out: Array, x: Array, bias: Array) -> None:
        weights = (self.runs, self.places, self.scales, bias)
        launch(_product, out, x, *weights, self.slice, self.x_length)


@routine
def _round_row(row: int, codes: Array, units: Array, values: Array, size: int, length: float, whole_bits: bool) -> None:
    depth = values.shape[1]
    for number in range(units.shape[1]):
        source, count = at(values, row * depth + number * size), min(size, depth - number * size)
        unit = unit_of(source, count, length)
        units[row, number] = np.exp2(np.ceil(np.log2(unit))) if whole_bits else unit
        round_to(at(codes, row * codes.shape[1] + number * size), source, count, units[row, number])


@kernel
def _round_weights(codes: Array, units: Array, weights: Array, size: int, length: float, whole_bits: bool) -> None:
    for row in prange(len(weights)):
        _round_row(signed(row), codes, units, weights, size, length, whole_bits)


@kernel
def _product(
    out: Array, x: Array, runs: Array, places: Array, scales: Array, bias: Array, size: int, length: float
) -> None:
    threads = thread_count()
    (rows, depth), slices = x.shape, scales.shape[1]
    rounded = np.empty((rows, slices * size + RUN), np.int16)  # so that rows do not collide in the cache
    units = np.empty((rows, slices), np.float32)
    if x.size < FEW:
        for row in range(rows):
            _round_row(row, rounded, units, x, size, length, False)
    else:
        for shared_row in prange(rows):
            _round_row(signed(shared_row), rounded, units, x, size, length, False)
    for thread in prange(threads):
        multiply_share(
            out,
            bias,
            (at(rounded, 0), rounded.shape[1]),
            (at(units, 0), slices),
            (at(runs, 0), at(places, 0)),
            (at(scales, 0), slices * PANEL),
            (depth, size),
            (signed(thread), threads),
        )
