"""A matrix of weights, packed for `tile.multiply`.

Its runs are dealt in turn to several stretches of memory. A core's prefetcher reads several streams at once, and so
takes weights from memory faster than it would from one.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.cpu.host import PANEL, Array, routine, signed, storage
from bulkhead_kernels.cpu.pointer import Pointer, at
from bulkhead_kernels.cpu.tile import NEAR, Matrix, from_cell, geometry, multiply

_STREAMS = 3
_FAR = 32
"""Several tiles prefetch the next slice, or this many runs ahead."""
_BLOCK_ROWS = 120
"""This much of x stays in the cache while the panels stream past it."""


@functools.cache
def _places(count: int) -> Array:
    """The list is too long, so that a prefetch past the last run finds an entry."""
    numbers = np.arange(count + _FAR).clip(max=count - 1)
    places: Array = numbers % _STREAMS * -(-count // _STREAMS) + numbers // _STREAMS
    return places


def pack(matrix: Tensor, run: int) -> tuple[Array, Array]:
    """[out, depth] as runs of [run, PANEL], and their places, panel by panel."""
    padding = (0, -matrix.shape[1] % run, 0, -len(matrix) % PANEL)
    matrix = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    count = matrix.numel() // (run * PANEL)
    packed, runs = storage((count + -count % _STREAMS, run, PANEL), matrix.dtype)
    source = matrix.to(packed.dtype).unflatten(1, (-1, run)).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)
    packed[torch.from_numpy(_places(count)[:count]).view(source.shape[:2])] = source
    return runs, _places(count)


@routine
def multiply_share(
    out: Array,
    bias: Array,
    x: Matrix,
    units: Matrix,
    w: tuple[Pointer, Pointer],
    scales: Matrix,
    depth: tuple[int, int],
    share: tuple[int, int],
) -> None:
    """One thread's panels. `share` is its number, and how many threads there are. The rest is as `multiply` has it."""
    rows, width = out.shape
    first, end = width // PANEL * share[0] // share[1], width // PANEL * (share[0] + 1) // share[1]
    tile_rows, run, _ = geometry(x[0])
    for row in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - row)
        multiply(
            (at(out, row * width + first * PANEL), width),
            (at(bias, first * PANEL), signed(0)),
            from_cell(x, row, signed(0)),
            from_cell(units, row, signed(0)),
            (
                w[0],
                at(w[1], first * ((depth[0] + run - 1) // run)),
                min(_FAR, max(depth[1] // run, 1)) if count > tile_rows else NEAR,
            ),
            from_cell(scales, first, signed(0)),
            (count, end - first),
            depth,
        )
