"""Matrix product: float32 [rows, in] to [rows, out], by whichever kernel suits the weights."""

import numpy as np
from torch import Tensor

from bulkhead_kernels.cpu.coarse import CoarsePanels
from bulkhead_kernels.cpu.fixed import FixedPanels
from bulkhead_kernels.cpu.floats import FloatPanels
from bulkhead_kernels.cpu.host import PAIR_PRODUCT, PANEL, floats
from bulkhead_kernels.cpu.quantized import QuantizedPanels
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.quantized import Quantized


class Linear:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None, fixed: bool = False) -> None:
        self.panels: FloatPanels | FixedPanels | CoarsePanels | QuantizedPanels
        if isinstance(weight, Quantized):
            self.width = len(weight.codes)
            self.panels = CoarsePanels(weight, weight.coarse) if weight.coarse else QuantizedPanels(weight)
            self.order = None if weight.order is None else weight.order.long().numpy()
        else:
            self.width, self.panels, self.order = len(weight), (FixedPanels if fixed else FloatPanels)(weight), None
        self.weight_bytes = self.panels.nbytes + (0 if self.order is None else self.order.nbytes)
        self.bias = floats(bias, -(-self.width // PANEL) * PANEL)

    def __call__(self, x: Tensor) -> Tensor:
        values = x.numpy()
        out = output(len(values), len(self.bias))
        if self.order is not None:
            ordered = output(len(values), len(self.order)).numpy()
            launch(np.take, values, self.order, 1, ordered, "clip")
            values = ordered
        self.panels.multiply(out.numpy(), values, self.bias)
        return out[:, : self.width].contiguous() if self.width % PANEL else out

    def rows(self, ids: Tensor) -> Tensor:
        assert isinstance(self.panels, FloatPanels)
        return self.panels.rows(ids)


def projection(weight: Tensor | Quantized, bias: Tensor | None) -> Linear:
    return Linear(weight, bias, fixed=PAIR_PRODUCT is not None and weight.dtype.itemsize == 2)
