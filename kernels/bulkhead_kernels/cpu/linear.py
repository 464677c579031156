"""Matrix product: float32 [rows, in] by weights packed as [panels, in, PANEL], in their own dtype, to [rows, out]."""

from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import THREADS, Array, floats, kernel, routine, signed
from bulkhead_kernels.cpu.pointer import at, read
from bulkhead_kernels.cpu.quantized import QuantizedPanels
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.tile import PANEL, TILE_ROWS, multiply, pack_panels
from bulkhead_kernels.quantized import Quantized

# A block of x this size stays in the second-level cache while the panels stream past it.
_BLOCK_ROWS = 120
_BLOCK_DEPTH = 1024


class Linear:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None) -> None:
        self.width = len(weight.codes if isinstance(weight, Quantized) else weight)
        self.panels = QuantizedPanels(weight) if isinstance(weight, Quantized) else pack_panels(weight)
        self.weight_bytes = self.panels.nbytes
        self.bias = floats(bias, -(-self.width // PANEL) * PANEL)

    def __call__(self, x: Tensor) -> Tensor:
        values = x.numpy()
        out = output(len(values), len(self.bias))
        if isinstance(self.panels, QuantizedPanels):
            self.panels.multiply(out.numpy(), values, self.bias)
        else:
            launch(_linear, out.numpy(), values, self.panels, self.bias, THREADS)
        return out[:, : self.width].contiguous() if self.width % PANEL else out

    def rows(self, ids: Tensor) -> Tensor:
        assert not isinstance(self.panels, QuantizedPanels)
        out = output(len(ids), self.panels.shape[1])
        launch(_unpack_rows, out.numpy(), self.panels, ids.numpy())
        return out


@routine
def _multiply_panels(out: Array, x: Array, panels: Array, bias: Array, first: int, end: int) -> None:
    rows, depth = x.shape
    width = out.shape[1]
    # Many rows take long enough over one panel to fetch the next. Few rows only stream.
    ahead = depth * PANEL if rows > TILE_ROWS else 128 * PANEL
    block_depth = _BLOCK_DEPTH if rows > TILE_ROWS else depth
    for row in range(0, rows, _BLOCK_ROWS):
        target = (at(out, row * width + first * PANEL), width)
        for k in range(0, depth, block_depth):
            multiply(
                target,
                target if k else (at(bias, first * PANEL), 0),
                (at(x, row * depth + k), depth),
                (at(panels, (first * depth + k) * PANEL), signed(PANEL)),
                (min(_BLOCK_ROWS, rows - row), min(block_depth, depth - k), end - first),
                (depth * PANEL, ahead),
            )


@kernel
def _linear(out: Array, x: Array, panels: Array, bias: Array, threads: int) -> None:
    count = len(panels)
    for thread in prange(threads):
        part = signed(thread)
        _multiply_panels(out, x, panels, bias, count * part // threads, count * (part + 1) // threads)


@kernel
def _unpack_rows(out: Array, panels: Array, ids: Array) -> None:
    depth = panels.shape[1]
    for row in prange(len(ids)):
        column = at(panels, ids[row] // PANEL * depth * PANEL + ids[row] % PANEL)
        for k in range(depth):
            out[row, k] = read(column, k * PANEL)
