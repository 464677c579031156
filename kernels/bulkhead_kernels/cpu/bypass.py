"""Takes the part of x along one direction round a coarse product, in float32; see `Apart`."""

from numba import prange

from bulkhead_kernels.cpu.host import Array, floats, kernel
from bulkhead_kernels.cpu.pointer import at
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.vector import LANES, fma, lane_sum, load, splat, store
from bulkhead_kernels.quantized import Apart


class Bypass:
    def __init__(self, apart: Apart, outputs: int) -> None:
        self.direction, self.response = floats(apart.direction, len(apart.direction)), floats(apart.response, outputs)

    def take_out(self, x: Array) -> tuple[Array, Array]:
        """The rest of each row, and the length of what was taken."""
        rest, lengths = output(*x.shape).numpy(), output(len(x), 1).numpy()
        launch(_take_out, rest, lengths, x, self.direction)
        return rest, lengths

    def add_back(self, out: Array, lengths: Array) -> None:
        launch(_add_back, out, lengths, self.response)


@kernel
def _take_out(rest: Array, lengths: Array, x: Array, direction: Array) -> None:
    count = len(direction)
    for row in prange(len(x)):
        source, total = at(x[row], 0), splat(0.0)
        for i in range(0, count, LANES):
            total = fma(load(source, i, count, 0.0), load(at(direction, 0), i, count, 0.0), total)
        lengths[row, 0] = length = lane_sum(total)
        for i in range(0, count, LANES):
            along = load(at(direction, 0), i, count, 0.0)
            store(at(rest[row], 0), i, count, fma(along, -length, load(source, i, count, 0.0)))


@kernel
def _add_back(out: Array, lengths: Array, response: Array) -> None:
    count = len(response)
    for row in prange(len(out)):
        target, length = at(out[row], 0), lengths[row, 0]
        for i in range(0, count, LANES):
            store(target, i, count, fma(load(at(response, 0), i, count, 0.0), length, load(target, i, count, 0.0)))
