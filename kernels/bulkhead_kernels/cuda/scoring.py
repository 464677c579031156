"""Log probabilities of float32 logits [rows, width]: of tokens [rows], and of each row's best `top` ids.

torch would pick its order of summing by a row's address, and its order of ties by the number of rows.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel
from bulkhead_kernels.cuda.scan import best_after, load_logits, row_tile


def log_probs(logits: Tensor, vocabulary: int, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = logits.shape
    chosen, top_values = logits.new_empty(rows), logits.new_empty((rows, top))
    top_ids = torch.empty_like(top_values, dtype=torch.int64)
    tile, warps = row_tile(width)
    _score[(rows,)](chosen, top_ids, top_values, logits, tokens, top, width, vocabulary, tile, num_warps=warps)
    return chosen, top_ids, top_values


@kernel("tokens", "top")
def _score(
    chosen: tensor, top_ids: tensor, top_values: tensor, logits: tensor, tokens: tensor, top: tensor, width: tensor,
    vocabulary: tensor, TILE: constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * width
    value, token = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    peak, _peak_id = best_after(row, width, value, token, TILE)
    masses = tl.zeros([TILE], tl.float32)
    for first in range(0, width, TILE):
        masses += tl.exp(load_logits(row, first + tl.arange(0, TILE), width) - peak)
    log_total = tl.log(tl.sum(masses))
    tl.store(chosen + number, tl.load(row + tl.load(tokens + number)) - peak - log_total)
    for place in range(top):
        value, token = best_after(row, vocabulary, value, token, TILE)
        tl.store(top_ids + number * top + place, token)
        tl.store(top_values + number * top + place, value - peak - log_total)
