"""Matrix product of int8 weights by coarse activations (see `Quantized.coarse`), in exact sums of byte products.

A run is a block of 16 quads. For each run, a row of x holds [3, 16] times two bytes: each quad's first two values, its
last two, and its step. The weights of two quads are two lines of a panel: one for their first two, one for the rest.
"""

import numpy as np
import torch
from numba import prange

from bulkhead_kernels.cpu.host import FEW, PANEL, Array, floats, kernel, routine, signed, thread_count
from bulkhead_kernels.cpu.panels import multiply_share, pack
from bulkhead_kernels.cpu.pointer import at
from bulkhead_kernels.cpu.tape import launch
from bulkhead_kernels.cpu.vector import (
    LANES,
    Vector,
    fma,
    if_at_least,
    lane_sum,
    load,
    magnitude,
    nearest,
    splat,
    store_rounded,
)
from bulkhead_kernels.quantized import QUAD_BLOCK, QUAD_LIMIT, ROW_TOTAL, Quantized


class CoarsePanels:
    def __init__(self, weight: Quantized) -> None:
        codes = torch.nn.functional.pad(weight.codes, (0, -weight.columns % QUAD_BLOCK))
        by_quads = codes.view(len(codes), -1, 2, 2, LANES // 2, 2).permute(0, 1, 4, 2, 5, 3).reshape(len(codes), -1)
        self.runs, self.places = pack(by_quads.view(torch.int32), QUAD_BLOCK // 4)
        self.scales = floats(weight.scales[:, 0], -(-len(codes) // PANEL) * PANEL)
        self.nbytes = self.runs.nbytes + self.scales.nbytes

    def multiply(self, out: Array, x: Array, bias: Array) -> None:
        launch(_product, out, x, self.runs, self.places, self.scales, bias)


@routine
def _two_bytes(low: Vector, high: Vector) -> Vector:
    return fma(high, 256.0, if_at_least(low, 0.0, low, low + 256.0))


@routine
def _round_row(row: int, rounded: Array, measures: Array, x: Array) -> None:
    count = x.shape[1]
    source, total = at(x, row * count), splat(0.0)
    for i in range(0, count, LANES):
        total += magnitude(load(source, i, count, 0.0))
    unit = lane_sum(total) / np.float32(ROW_TOTAL) + np.float32(1e-30)
    inverse, total = np.float32(1) / unit, splat(0.0)
    for i in range(0, count, QUAD_BLOCK):
        a, b = load(source, i, count, 0.0), load(source, i + LANES, count, 0.0)
        c, d = load(source, i + 2 * LANES, count, 0.0), load(source, i + 3 * LANES, count, 0.0)
        twice_reach = magnitude(a) + magnitude(b) + magnitude(c) + magnitude(d) + magnitude(a + b + c + d)
        step = nearest(fma(twice_reach, inverse / np.float32(2 * QUAD_LIMIT), 0.501))
        factor = inverse / step
        a, b, c, d = nearest(a * factor), nearest(b * factor), nearest(c * factor), nearest(d * factor)
        total = fma(a + b + c + d, step, total)
        target = at(rounded, row * rounded.shape[1] + i // 4 * 3)
        store_rounded(target, 0, _two_bytes(a, b))
        store_rounded(target, LANES, _two_bytes(c, d))
        store_rounded(target, 2 * LANES, step)
    measures[row, 0], measures[row, 1] = unit, lane_sum(total) * np.float32(-128)


@kernel
def _product(out: Array, x: Array, runs: Array, places: Array, scales: Array, bias: Array) -> None:
    threads = thread_count()
    rows, blocks = len(x), (x.shape[1] + QUAD_BLOCK - 1) // QUAD_BLOCK
    rounded = np.empty((rows, 3 * LANES * blocks + 32), np.uint16)  # so that rows do not collide in the cache
    measures = np.empty((rows, 2), np.float32)
    if x.size < FEW:
        for row in range(rows):
            _round_row(row, rounded, measures, x)
    else:
        for shared_row in prange(rows):
            _round_row(signed(shared_row), rounded, measures, x)
    for thread in prange(threads):
        multiply_share(
            out,
            bias,
            (at(rounded, 0), rounded.shape[1]),
            (at(measures, 0), signed(2)),
            (at(runs, 0), at(places, 0)),
            (at(scales, 0), signed(PANEL)),
            (blocks * QUAD_BLOCK, blocks * QUAD_BLOCK),
            (signed(thread), threads),
        )
