"""The layouts of quantised weights. Every checkpoint format is repacked into one of these at load."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["int8", "int4", "fp8"]

GROUP_MULTIPLE = 16
"""Every group's size is a multiple of this, unless the matrix is coarse."""

OCTET_BLOCK = 64
MIXED_LIMIT, ONE_SIGN_LIMIT = 125.4, 120.0
"""See `Coarse`. Rounded, an octet's values of one sign add up to 128 at most, so its products fit in 16 bits.

Eight of one sign get a multiple of 8, since equal values would otherwise all be rounded the same way.
"""
ROW_TOTAL, LARGEST_STEP = 15.5e6, 32000.0
"""With these a row's products fit in 32 bits, and a step in 16."""

MIDPOINTS: dict[Kind, int] = {"int8": 128, "int4": 8, "fp8": 0}


class Apart(NamedTuple):
    """x's part along one direction is taken out before the product, and its length times `response` is added after."""

    direction: Tensor  # float32 [columns], of length 1
    response: Tensor  # float32 [out]


class Coarse(NamedTuple):
    """The matrix multiplies x * gains, rounded to bytes.

    In each block of OCTET_BLOCK columns, the eight that are 8 apart are an octet, and are multiples of one step. It
    needs a step of which neither its positive values nor its negative ones add up to the limit, and gets the next whole
    number of units. A unit is the sum of the row's magnitudes over ROW_TOTAL, plus its greatest need over LARGEST_STEP.
    So an outlier blurs only its own octet.
    """

    gains: Tensor  # float32 [columns]
    apart: Apart | None = None


@dataclass(frozen=True)
class Quantized:
    """A matrix [out, columns] whose element (o, c) is (code[o, c] - zeros[o, g]) * scales[o, g], g = c // group_size.

    Groups are all of one size, which need not be a power of two; a row may be a single group. Tensors are contiguous.

    int8: codes are uint8 [out, columns].
    int4: uint8 [out, columns / 2], with column 2i in the low half of byte i, and column 2i + 1 in the high half.
    fp8: float8_e4m3fn [out, columns], never NaN, and there are no zeros.

    With an `order`, column c multiplies x[:, order[c]]. That is how act-order's scattered groups are brought together,
    and how a group that a shard cuts short is filled up: with columns of weight 0, which name an input a second time.
    """

    kind: Kind
    codes: Tensor
    scales: Tensor  # [out, groups]: float16, bfloat16 or float32, whatever `dtype` is
    zeros: Tensor | None  # uint8 [out, groups]; without them, MIDPOINTS[kind]
    order: Tensor | None  # int32 [columns]
    dtype: torch.dtype  # of the model's other weights, which decides that of the activations
    coarse: Coarse | None = None  # only for int8 with one group and no zeros

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * (2 if self.kind == "int4" else 1)

    @property
    def group_size(self) -> int:
        return self.columns // self.scales.shape[1]

    def unpacked(self) -> Tensor:
        """The codes as [out, columns]."""
        return torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1) if self.kind == "int4" else self.codes

    def dequantized(self) -> Tensor:
        """float32 [out, columns]."""
        groups: Tensor = self.unpacked().float().unflatten(1, (-1, self.group_size))
        groups -= MIDPOINTS[self.kind] if self.zeros is None else self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1)


def random_quantized(
    kind: Kind, shape: tuple[int, int], group_size: int, zeros: bool, ordered: bool, dtype: torch.dtype, device: str
) -> Quantized:
    """For checking kernels: every code occurs, and products with unit inputs are about 1. `shape` is [out, columns]."""
    out, columns = shape
    codes = torch.randint(256, (out, columns // 2 if kind == "int4" else columns), dtype=torch.uint8, device=device)
    if kind == "fp8":
        codes = codes.masked_fill_(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
    groups = (out, columns // group_size)
    scales = (torch.rand(groups, device=device) + 0.5) * columns**-0.5 / (5 if kind == "int4" else 80)
    points = torch.randint(2 * MIDPOINTS[kind], groups, dtype=torch.uint8, device=device) if zeros else None
    order = torch.randperm(columns, dtype=torch.int32, device=device) if ordered else None
    return Quantized(kind, codes, scales.to(dtype), points, order, dtype)
