"""How one program passes over a row of float32 logits, a tile at a time."""

import triton.language as tl
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import padded, routine


def row_tile(width: int) -> tuple[int, int]:
    """The tile and its warps. One program has to keep many loads in flight to read its row quickly."""
    tile = min(padded(width), 4096)
    return tile, max(1, tile // 256)


@routine
def load_logits(row: tensor, ids: tensor, count: tensor) -> tensor:
    return tl.load(row + ids, ids < count, float("-inf"))


@routine
def best_after(row: tensor, count: tensor, last: tensor, last_id: tensor, TILE: constexpr) -> tuple[tensor, tensor]:
    """The next logit and its id, which is below `count`, by falling logit and rising id. NaN counts as infinity."""
    best, best_ids = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32) + count
    for first in range(0, count, TILE):
        ids = first + tl.arange(0, TILE)
        logits = load_logits(row, ids, count)
        logits = tl.where(logits == logits, logits, float("inf"))
        follows = (logits < last) | ((logits == last) & (ids > last_id))
        wins = follows & ((logits > best) | (best_ids >= count))
        best, best_ids = tl.where(wins, logits, best), tl.where(wins, ids, best_ids)
    peak = tl.max(best)
    return peak, tl.minimum(tl.min(tl.where(best == peak, best_ids, count)), count - 1)
