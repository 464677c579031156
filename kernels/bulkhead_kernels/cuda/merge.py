"""Joins the lanes of attention: sums [rows, heads, lanes, head_size] to [rows, heads, head_size].

`log_totals` [rows, heads, lanes] holds the binary logarithm of each lane's softmax denominator. Only the lanes that
were dealt one of a row's keys have been written, and only those are read.
"""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, padded

MOST_LANES = 16


def merge_lanes(out: Tensor, sums: Tensor, log_totals: Tensor, positions: Tensor, window: int, split: int) -> None:
    rows, heads, lanes, size = sums.shape
    _merge[rows, heads](
        out, sums, log_totals, positions, lanes, window, split, size, padded(size), MOST_LANES, num_warps=2
    )


@kernel("positions", "lanes", "window", "split")
def _merge(
    out: tensor, sums: tensor, log_totals: tensor, positions: tensor, lanes: tensor, window: tensor, split: tensor,
    SIZE: constexpr, PADDED: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    place = row * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + row).to(tl.int32)
    first, last = tl.maximum(position - window + 1, 0) // split, position // split
    lane, dim = tl.arange(0, LANES), tl.arange(0, PADDED)
    dealt = (lane < lanes) & ((lane + lanes - first % lanes) % lanes <= last - first)
    logs = tl.load(log_totals + place * lanes + lane, dealt, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    parts = tl.load(sums + (place * lanes + lane)[:, None] * SIZE + dim[None, :], dealt[:, None] & (dim < SIZE), 0.0)
    tl.store(out + place * SIZE + dim, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dim < SIZE)
