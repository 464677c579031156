"""Matrix product by quantised weights: float32 [rows, in] to [rows, out, rounded up to a panel].

Codes are packed as [panels, columns / n, PANEL], n to an element, and scales and zeros as [panels, groups, PANEL]. For
integer weights in a 16-bit model, each slice of each row of x is rounded to int16 with a scale of its own, which is
finer than float16 for all but its smallest values.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import FEW, PANEL, Array, kernel, routine, signed, storage, thread_count
from bulkhead_kernels.cpu.pointer import at, write
from bulkhead_kernels.cpu.quantized_tile import ROWS, SLICE, STAND_INS, WIDE_ROWS, add_slice
from bulkhead_kernels.cpu.tape import launch
from bulkhead_kernels.cpu.vector import largest_magnitude
from bulkhead_kernels.quantized import MIDPOINTS, Quantized

_BLOCK_ROWS = 96


class QuantizedPanels:
    def __init__(self, weight: Quantized) -> None:
        self.codes = _pack_panels(_elements(weight)).view(STAND_INS[weight.kind])
        self.scales = _pack_panels(weight.scales)
        self.zeros = np.full((1, 1, PANEL), MIDPOINTS[weight.kind], np.uint8)
        if weight.zeros is not None:
            self.zeros = _pack_panels(weight.zeros)
        size = weight.group_size
        starts = [group + offset for group in range(0, weight.columns, size) for offset in range(0, size, SLICE)]
        self.bounds = np.array([*starts, weight.columns])
        self.like_x = np.empty(0, np.float32 if weight.kind == "fp8" or weight.dtype == torch.float32 else np.int16)
        self.nbytes = self.codes.nbytes + self.scales.nbytes + self.zeros.nbytes

    def multiply(self, out: Array, x: Array, bias: Array) -> None:
        weights = (self.codes, self.scales, self.zeros)
        launch(_product, out, x, *weights, self.bounds, bias, self.like_x)


def _pack_panels(matrix: Tensor) -> Array:
    """[out, depth] as [panels, depth, PANEL], with zeros past the last output."""
    whole, rest = divmod(len(matrix), PANEL)
    packed, panels = storage((whole + (rest > 0), matrix.shape[1], PANEL), matrix.dtype)
    packed[:whole] = matrix[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2)
    if rest:
        packed[whole] = 0
        packed[whole, :, :rest] = matrix[whole * PANEL :].T
    return panels


def _elements(weight: Quantized) -> Tensor:
    """In a 32-bit element, the low half holds the even columns and the high half the odd ones."""
    codes = weight.unpacked().view(torch.uint8)
    if weight.kind == "fp8":
        return codes
    halves = codes.unflatten(1, (-1, 4 if weight.kind == "int4" else 2, 2)).mT
    if weight.kind == "int4":
        halves = halves[..., 0::2] | halves[..., 1::2] << 4
    words: Tensor = halves.contiguous().flatten(1).view(torch.int32)
    return words


@routine
def _round_row(row: int, rounded: Array, measures: Array, x: Array, bounds: Array) -> None:
    for number in range(len(bounds) - 1):
        count = bounds[number + 1] - bounds[number]
        source = at(x, row * x.shape[1] + bounds[number])
        target = at(rounded, row * rounded.shape[1] + bounds[number])
        unit = largest_magnitude(source, count) / np.float32(32766) + np.float32(1e-30)
        inverse = np.float32(1) / unit
        for i in range(count):
            write(target, i, source[i] * inverse)
        total = np.int32(0)
        for i in range(count):
            total = np.int32(total + np.int32(target[i]))
        measures[number, row, 0], measures[number, row, 1] = unit, -total


@routine
def _multiply_panels(
    out: Array, x: Array, measures: Array, weights: tuple[Array, Array, Array], bounds: Array, first: int, end: int
) -> None:
    codes, scales, zeros = weights
    rows, width = out.shape
    depth, groups, columns = codes.shape[1], scales.shape[1], bounds[-1]
    has_zeros = zeros.size > PANEL
    per_element, group_size = columns // depth, columns // groups
    for block in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - block)
        height = -(-count // -(-count // ROWS))
        panel = first
        while panel < end:
            wide = count <= WIDE_ROWS and panel + 1 < end
            group, line = panel * groups, at(codes, panel * depth * PANEL)
            group_end = group_size
            for number in range(len(bounds) - 1):
                start, stop = bounds[number], bounds[number + 1]
                for row in range(block, block + count, height):
                    add_slice(
                        min(height, block + count - row) - 1 + wide * ROWS,
                        (at(out, row * width + panel * PANEL), width),
                        (at(x, row * x.shape[1] + start), x.shape[1]),
                        (at(measures, (number * rows + row) * 2), signed(2)),
                        (line, depth * PANEL),
                        (at(scales, group * PANEL), groups * PANEL),
                        (at(zeros, group * PANEL * has_zeros), groups * PANEL * has_zeros),
                        stop - start,
                    )
                line = at(line, (stop - start) * (PANEL // per_element))
                if stop == group_end:
                    group, group_end = group + 1, group_end + group_size
            panel += 1 + wide


@routine
def _start_from_bias(out: Array, bias: Array, first: int, end: int) -> None:
    for row in range(len(out)):
        target, source = at(out, row * out.shape[1] + first), at(bias, first)
        for i in range(end - first):
            target[i] = source[i]


@kernel
def _product(
    out: Array, x: Array, codes: Array, scales: Array, zeros: Array, bounds: Array, bias: Array, like_x: Array
) -> None:
    threads = thread_count()
    rows, count = len(x), len(codes)
    rounded = np.empty((rows, x.shape[1] + 32), like_x.dtype)  # so that rows do not collide in the cache
    measures = np.empty((len(bounds) - 1, rows, 2), np.float32)
    if x.size < FEW:
        for row in range(rows):
            _round_row(row, rounded, measures, x, bounds)
    else:
        for shared_row in prange(rows):
            _round_row(signed(shared_row), rounded, measures, x, bounds)
    for thread in prange(threads):
        first, end = count * signed(thread) // threads, count * (signed(thread) + 1) // threads
        _start_from_bias(out, bias, first * PANEL, end * PANEL)
        _multiply_panels(out, rounded, measures, (codes, scales, zeros), bounds, first, end)
