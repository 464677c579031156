"""Matrix product: [rows, columns] by weights [out, columns], plain or in a `Quantized` layout, to [rows, out].

Plain weights go to cuBLAS, unless the result has to be exact. The kernel takes the weights as the tensor cores' left
operand and widens them in registers, so one row and thousands run the same instructions over the columns in the same
order. Only the fast way departs from that: for few rows it splits the columns between programs, and for many it
rounds the activations to FP8 too, where the weights are FP8 and the card has such arithmetic.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import current_card, kernel, routine, tiles
from bulkhead_kernels.cuda.fp8 import round_rows, widen
from bulkhead_kernels.cuda.splits import add_splits
from bulkhead_kernels.quantized import MIDPOINTS, Quantized

FEW_ROWS = 64
"""Up to here a product waits for memory, and beyond for arithmetic."""

_BAND = 8  # tiles of rows that pass over the weights together, so that both stay in the second-level cache
_MOST_SPLITS = 8


class Linear:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None, exact: bool = False) -> None:
        self.exact, self.card = exact, current_card()
        self.scales = self.zeros = self.order = None
        if isinstance(weight, Quantized):
            self.kind: str = weight.kind
            self.codes = weight.codes if self.card.has_fp8 else weight.codes.view(torch.uint8)
            self.midpoint, self.zeros, self.order = MIDPOINTS[weight.kind], weight.zeros, weight.order
            self.scales = weight.scales.float() if weight.scales.shape[1] == 1 else weight.scales
            self.group = weight.group_size if weight.scales.shape[1] > 1 else None
        else:
            self.kind, self.midpoint, self.group = "plain", 0, None
            self.codes = weight.clone(memory_format=torch.contiguous_format)
        self.depth = math.gcd(self.group or 0, 256 // weight.dtype.itemsize // (2 if self.kind == "plain" else 1))
        self.bias = None if bias is None else bias.to(weight.dtype, copy=True)
        held = (self.codes, self.scales, self.zeros, self.order)
        self.weight_bytes = sum(part.nbytes for part in held if part is not None)

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "plain" and not self.exact:
            return torch.nn.functional.linear(x, self.codes, self.bias)
        if self.order is not None:
            x = x.index_select(1, self.order)
        (rows, columns), width = x.shape, len(self.codes)
        out, row_scales = x.new_empty((rows, width)), None
        if self.rounds_activations(rows):
            x, row_scales = round_rows(x)

        tile_rows, tile_width = (16, 64) if rows <= 16 else (64, 64) if rows <= FEW_ROWS else (128, 128)
        row_tiles, width_tiles, rounds = tiles(rows, tile_rows), tiles(width, tile_width), tiles(columns, self.depth)
        splits = 1
        if not self.exact and rows <= FEW_ROWS:
            splits = max(1, min(2 * self.card.processors // width_tiles, rounds // 4, _MOST_SPLITS))
        parts = out.new_empty((splits if splits > 1 else 0, rows, width), dtype=torch.float32)
        round_bytes = self.depth * (tile_rows * x.itemsize + tile_width * self.codes.itemsize)
        stages = min(4, self.card.shared_memory // round_bytes)
        _multiply[min(row_tiles, _BAND), width_tiles, tiles(row_tiles, _BAND) * splits](
            out, parts, x, row_scales, self.codes, self.scales, self.zeros, self.bias,
            rows, width, columns, self.codes.shape[1], self.group, splits, tiles(rounds, splits),
            self.kind, self.midpoint, tile_rows, tile_width, self.depth,
            num_warps=tile_width // 16, num_stages=stages,
        )  # fmt: skip
        if splits > 1:
            add_splits(out, parts)
        return out

    def rows(self, ids: Tensor) -> Tensor:
        return self.codes.index_select(0, ids)

    def rounds_activations(self, rows: int) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn and not self.group and not self.exact and rows > FEW_ROWS


@routine
def _centred(codes: tensor, zero: tensor) -> tensor:
    """Codes less their zero point. Placed in the mantissa of 2 ** 23, they need no slow conversion from integers."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 8388608.0)


@kernel("rows", "splits", "rounds")
def _multiply(
    out: tensor, parts: tensor, x: tensor, row_scales: tensor, codes: tensor, scales: tensor, zeros: tensor,
    bias: tensor, rows: tensor, width: tensor, columns: tensor, stride: tensor, group: tensor, splits: tensor,
    rounds: tensor, KIND: constexpr, MIDPOINT: constexpr, ROWS: constexpr, WIDTH: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(2) % splits
    first_row = (tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)) * ROWS
    if first_row >= rows:
        return
    row = (first_row + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)[:, None]
    inside = output < width
    STORED: constexpr = DEPTH // 2 if KIND == "int4" else DEPTH
    zero = MIDPOINT
    if zeros is not None and group is None:
        zero = tl.load(zeros + output, inside, 0).to(tl.float32)

    total = tl.zeros([WIDTH, ROWS], tl.float32)
    for turn in range(split * rounds, tl.minimum((split + 1) * rounds, tl.cdiv(columns, DEPTH))):
        column = turn * DEPTH + tl.arange(0, DEPTH)[:, None]
        inputs = tl.load(x + row * columns + column, (row < rows) & (column < columns), 0.0)
        stored = turn * STORED + tl.arange(0, STORED)[None, :]
        weights = tl.load(codes + output * stride + stored, inside & (stored < stride), 0.0)
        if row_scales is not None:
            # FP8 arithmetic keeps few bits of a sum, so each tile's is carried over in float32.
            total = tl.dot(weights, inputs, total, max_num_imprecise_acc=DEPTH)
        else:
            if group is not None:
                which = output * (columns // group) + turn * DEPTH // group
            if KIND == "int4":
                weights = tl.interleave(weights & 15, weights >> 4)
            if KIND == "fp8":
                weights = widen(weights)
            elif zeros is not None and group is not None:
                weights = _centred(weights, tl.load(zeros + which, inside, 0).to(tl.float32))
            elif KIND != "plain":
                weights = _centred(weights, zero)
            if group is not None:
                weights = weights.to(tl.float32) * tl.load(scales + which, inside, 0.0).to(tl.float32)
            total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")

    if scales is not None and group is None:
        total *= tl.load(scales + output, inside, 0.0)
    if row_scales is not None:
        total *= tl.load(row_scales + row, row < rows, 0.0)
    if bias is not None:
        total += tl.load(bias + output, inside & (split == 0), 0.0).to(tl.float32)
    if splits == 1:
        tl.store(out + row * width + output, total, inside & (row < rows))
    else:
        tl.store(parts + (split * rows + row) * width + output, total, inside & (row < rows))
