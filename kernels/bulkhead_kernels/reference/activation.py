"""The MLP's activation: [rows, width] to the same, or when gated, [rows, 2 * width] to [rows, width]."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from bulkhead_kernels.ops import ActivationKind

_FUNCTIONS: dict[ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": Tensor.tanh,
}


def activate(x: Tensor, kind: ActivationKind, gated: bool) -> Tensor:
    if not gated:
        return _FUNCTIONS[kind](x)
    gate, up = x.chunk(2, dim=-1)
    return _FUNCTIONS[kind](gate) * up
