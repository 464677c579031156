"""To and from FP8 (e4m3): activations [rows, width] to codes of that shape and float32 scales [rows]."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, routine

_TILE = 4096
_LARGEST = tl.constexpr(448.0)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32)
    _round[(len(x),)](codes, scales, x, x.shape[1], _TILE, num_warps=8)
    return codes, scales


@routine
def widen(codes: tensor) -> tensor:
    """As float16. A card without FP8 is given bytes: moved to float16's fields, they are 256 times too small."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.uint16)
        wide = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0
    else:
        wide = codes.to(tl.float16)
    return wide


@kernel()
def _round(codes: tensor, scales: tensor, x: tensor, width: tensor, TILE: constexpr) -> None:
    origin = tl.program_id(0).to(tl.int64) * width
    sizes = tl.zeros([TILE], tl.float32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        values = tl.load(x + origin + columns, columns < width, 0.0).to(tl.float32)
        sizes = tl.maximum(sizes, tl.where(values == values, tl.abs(values), float("inf")))  # NaN must not be lost
    scale = tl.maximum(tl.max(sizes), 1e-20) / _LARGEST
    tl.store(scales + tl.program_id(0), scale)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        values = tl.load(x + origin + columns, columns < width, 0.0).to(tl.float32)
        tl.store(codes + origin + columns, (values / scale).to(tl.float8e4nv), columns < width)
