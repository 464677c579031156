"""The MLP's activation: [rows, width] to the same, or when gated, [rows, 2 * width] to [rows, width]."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, routine, tiles
from bulkhead_kernels.ops import ActivationKind

_TILE = 1024


def activate(x: Tensor, kind: ActivationKind, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty((rows, width))
    _activate[rows, tiles(width, _TILE)](out, x, width, kind, gated, _TILE)
    return out


@routine
def tanh(x: tensor) -> tensor:
    """Near 0, where the quotient would lose its digits, by the series."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), tl.where(x < 0, -size, size))


@kernel()
def _activate(out: tensor, x: tensor, width: tensor, KIND: constexpr, GATED: constexpr, TILE: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < width
    source = x + row * width * (2 if GATED else 1) + columns
    y = tl.load(source, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        y = y / (1 + tl.exp(-y))
    elif KIND == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif KIND == "relu":
        y = tl.where(y < 0, 0.0, y)
    else:
        tl.static_assert(KIND == "tanh")
        y = tanh(y)
    if GATED:
        y *= tl.load(source + width, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, y, inside)
