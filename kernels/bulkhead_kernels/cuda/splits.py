"""Adds up a product whose columns were split between programs: float32 [splits, rows, out] to [rows, out]."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, tiles

_TILE = 256


def add_splits(out: Tensor, parts: Tensor) -> None:
    _add[(tiles(out.numel(), _TILE),)](out, parts, len(parts), out.numel(), _TILE)


@kernel("splits", "size")
def _add(out: tensor, parts: tensor, splits: tensor, size: tensor, TILE: constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + places, places < size, 0.0)
    tl.store(out + places, total, places < size)
