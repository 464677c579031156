"""Matrix product by weights that are kept in their own float type, and widened as they are read."""

import numpy as np
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import PANEL, Array, kernel, signed, thread_count
from bulkhead_kernels.cpu.panels import multiply_share, pack
from bulkhead_kernels.cpu.pointer import at, read
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.turns import RUN

_ONES = np.ones(PANEL, np.float32)


class FloatPanels:
    def __init__(self, weight: Tensor) -> None:
        self.runs, self.places = pack(weight, RUN)
        self.depth, self.nbytes = weight.shape[1], self.runs.nbytes

    def multiply(self, out: Array, x: Array, bias: Array) -> None:
        launch(_product, out, x, self.runs, self.places, bias, _ONES)

    def rows(self, ids: Tensor) -> Tensor:
        out = output(len(ids), self.depth)
        launch(_unpack_rows, out.numpy(), self.runs, self.places, ids.numpy())
        return out


@kernel
def _product(out: Array, x: Array, runs: Array, places: Array, bias: Array, ones: Array) -> None:
    threads = thread_count()
    depth = x.shape[1]
    for thread in prange(threads):
        unscaled, w = (at(ones, 0), signed(0)), (at(runs, 0), at(places, 0))
        multiply_share(out, bias, (at(x, 0), depth), unscaled, w, unscaled, (depth, depth), (signed(thread), threads))


@kernel
def _unpack_rows(out: Array, runs: Array, places: Array, ids: Array) -> None:
    depth = out.shape[1]
    for row in prange(len(ids)):
        listed, column = at(places, ids[row] // PANEL * ((depth + RUN - 1) // RUN)), at(runs, ids[row] % PANEL)
        for k in range(depth):
            out[row, k] = read(column, (listed[k // RUN] * RUN + k % RUN) * PANEL)
