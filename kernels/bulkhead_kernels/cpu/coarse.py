"""Matrix product of int8 weights by activations in bytes (see `Coarse`), in exact sums of byte products.

A run is a block of 8 octets. For each run, a row of x holds [4, 8] times two bytes, which are a quarter of each octet,
and then the steps twice over. The weights of two octets are four lines of a panel, one for each quarter.
"""

import numpy as np
import torch
from numba import prange

from bulkhead_kernels.cpu.bypass import Bypass
from bulkhead_kernels.cpu.host import FEW, PANEL, Array, floats, kernel, routine, signed, thread_count
from bulkhead_kernels.cpu.panels import multiply_share, pack
from bulkhead_kernels.cpu.pointer import Pointer, at
from bulkhead_kernels.cpu.tape import launch
from bulkhead_kernels.cpu.vector import (
    LANES,
    Vector,
    add_halves,
    fma,
    if_at_least,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    nearest,
    splat,
    store,
    store_rounded,
)
from bulkhead_kernels.quantized import (
    LARGEST_STEP,
    MIXED_LIMIT,
    OCTET_BLOCK,
    ONE_SIGN_LIMIT,
    ROW_TOTAL,
    Coarse,
    Quantized,
)


class CoarsePanels:
    def __init__(self, weight: Quantized, coarse: Coarse) -> None:
        codes = torch.nn.functional.pad(weight.codes, (0, -weight.columns % OCTET_BLOCK))
        in_turns = codes.view(len(codes), -1, 2, 2, 2, 4, 2).permute(0, 1, 5, 2, 4, 6, 3).reshape(len(codes), -1)
        self.runs, self.places = pack(in_turns.view(torch.int32), OCTET_BLOCK // 4)
        self.scales = floats(weight.scales[:, 0], -(-len(codes) // PANEL) * PANEL)
        self.gains = floats(coarse.gains, codes.shape[1])
        self.apart = None if coarse.apart is None else Bypass(coarse.apart, len(self.scales))
        self.nbytes = self.runs.nbytes + self.scales.nbytes + self.gains.nbytes

    def multiply(self, out: Array, x: Array, bias: Array) -> None:
        weights = (self.runs, self.places, self.scales, bias, self.gains)
        if self.apart:
            rest, lengths = self.apart.take_out(x)
            launch(_product, out, rest, *weights)
            self.apart.add_back(out, lengths)
        else:
            launch(_product, out, x, *weights)


@routine
def _whole(pointer: Pointer, index: int) -> Vector:
    return load(at(pointer, index), 0, LANES, 0.0)


@routine
def _two_bytes(low: Vector, high: Vector) -> Vector:
    return fma(high, 256.0, if_at_least(low, 0.0, low, low + 256.0))


@routine
def _round_row(row: int, rounded: Array, measures: Array, x: Array, gains: Array) -> None:
    """The step that each octet needs waits in the row of `measures` until the unit is known."""
    count, blocks = x.shape[1], len(gains) // OCTET_BLOCK
    source, target = at(x, row * count), at(rounded, row * rounded.shape[1])
    needs, gain = at(measures, row * measures.shape[1] + LANES), at(gains, 0)
    total, peak = splat(0.0), splat(0.0)
    for block in range(blocks):
        sizes, sums = splat(0.0), splat(0.0)
        for offset in range(0, OCTET_BLOCK, LANES):
            i = block * OCTET_BLOCK + offset
            scaled = load(source, i, count, 0.0) * _whole(gain, i)
            sizes, sums = sizes + magnitude(scaled), sums + scaled
        size, excess = add_halves(sizes), magnitude(add_halves(sums))
        need = (size + excess) * if_at_least(excess, size, 0.5 / ONE_SIGN_LIMIT, 0.5 / MIXED_LIMIT)
        store(at(needs, block * LANES), 0, LANES, need)
        total, peak = total + sizes, maximum(need, peak)
    unit = lane_sum(total) / np.float32(ROW_TOTAL) + lane_max(peak) / np.float32(LARGEST_STEP) + np.float32(1e-30)
    inverse, total = np.float32(1) / unit, splat(0.0)
    for block in range(blocks):
        step = nearest(fma(_whole(needs, block * LANES), inverse, 0.501))
        store_rounded(target, (3 * block + 2) * LANES, step)
        factor, sums = inverse / step, splat(0.0)
        for half in range(2):
            i = block * OCTET_BLOCK + half * 2 * LANES
            low = nearest(load(source, i, count, 0.0) * _whole(gain, i) * factor)
            high = nearest(load(source, i + LANES, count, 0.0) * _whole(gain, i + LANES) * factor)
            store_rounded(target, (3 * block + half) * LANES, _two_bytes(low, high))
            sums += low + high
        total = fma(sums, step, total)
    measures[row, 0], measures[row, 1] = unit, lane_sum(total) * np.float32(-128)


@kernel
def _product(out: Array, x: Array, runs: Array, places: Array, scales: Array, bias: Array, gains: Array) -> None:
    threads = thread_count()
    rows, blocks = len(x), len(gains) // OCTET_BLOCK
    rounded = np.empty((rows, 3 * LANES * blocks + 32), np.uint16)  # so that rows do not collide in the cache
    measures = np.empty((rows, LANES * (1 + blocks)), np.float32)
    if x.size < FEW:
        for row in range(rows):
            _round_row(row, rounded, measures, x, gains)
    else:
        for shared_row in prange(rows):
            _round_row(signed(shared_row), rounded, measures, x, gains)
    for thread in prange(threads):
        multiply_share(
            out,
            bias,
            (at(rounded, 0), rounded.shape[1]),
            (at(measures, 0), measures.shape[1]),
            (at(runs, 0), at(places, 0)),
            (at(scales, 0), signed(PANEL)),
            (len(gains), len(gains)),
            (signed(thread), threads),
        )
