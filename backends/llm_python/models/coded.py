"""A quantised matrix between its checkpoint and the kernels, in a form that can be cut and joined in any way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bulkhead_kernels.quantized import GROUP_MULTIPLE, MIDPOINTS, Kind, Quantized

Index = range | Tensor


def take(tensor: Tensor, axis: int, index: Index) -> Tensor:
    if isinstance(index, range):
        return tensor.narrow(axis, index.start, len(index))
    return tensor.index_select(axis, index.to(tensor.device))


@dataclass(frozen=True)
class Coded:
    """Element (o, i) is (codes[o, i] - zeros[o, g]) * scales[o, g], where g is groups[i]."""

    kind: Kind
    codes: Tensor  # uint8 [out, in], one to a byte
    scales: Tensor  # [out, groups]
    zeros: Tensor  # uint8 [out, groups]
    groups: Tensor  # int64 [in]

    def take(self, axis: int, index: Index) -> "Coded":
        codes = take(self.codes, axis, index)
        if axis:
            return replace(self, codes=codes, groups=take(self.groups, 0, index))
        return replace(self, codes=codes, scales=take(self.scales, 0, index), zeros=take(self.zeros, 0, index))

    def joins(self, other: "Coded") -> bool:
        alike = (self.kind, self.scales.dtype, self.scales.shape[1]) == (
            other.kind,
            other.scales.dtype,
            other.scales.shape[1],
        )
        return alike and torch.equal(self.groups, other.groups)

    def dense(self) -> Tensor:
        codes = self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.codes
        return (codes.float() - self.zeros[:, self.groups]) * self.scales[:, self.groups]

    def packed(self, dtype: torch.dtype) -> Quantized:
        """Sorts the columns by group. Groups of unequal sizes are cut into equal ones, and the last of each padded."""
        present, counts = self.groups.unique(return_counts=True)
        symmetric = bool((self.zeros == MIDPOINTS[self.kind]).all())
        size = _group_size(counts.tolist(), 0.5 if self.kind == "int4" else 1, self.scales.itemsize + (not symmetric))
        pieces = -(-counts // size)
        owners = present.repeat_interleave(pieces)
        zeros, codes, order = self.zeros[:, owners], self.codes, None

        inputs = self.groups.argsort(stable=True)
        straight = torch.arange(len(inputs), device=inputs.device)
        if len(owners) * size > len(inputs) or not torch.equal(inputs, straight):
            padding = pieces * size - counts
            columns = straight + (padding.cumsum(0) - padding).repeat_interleave(counts)
            order = inputs.new_full((len(owners) * size,), -1).index_copy_(0, columns, inputs)
            padded = order < 0
            order = order[torch.where(padded, 0, torch.arange(len(order), device=order.device)).cummax(0).values]
            codes = torch.where(padded, zeros.repeat_interleave(size, 1), self.codes[:, order])
        if self.kind == "int4":
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        codes = codes.clone(memory_format=torch.contiguous_format)  # a view would keep the whole matrix alive
        return Quantized(
            kind=self.kind,
            codes=codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else codes,
            scales=self.scales[:, owners].contiguous(),
            zeros=None if symmetric else zeros.contiguous(),
            order=None if order is None else order.int(),
            dtype=dtype,
        )


def _group_size(counts: list[int], code_bytes: float, group_bytes: int) -> int:
    """The size that takes the least memory, padding included."""
    whole = -(-max(counts) // GROUP_MULTIPLE) * GROUP_MULTIPLE
    sizes = {whole, math.gcd(*counts), *(GROUP_MULTIPLE << doublings for doublings in range(5))}
    return min(
        (size for size in sorted(sizes, reverse=True) if size % GROUP_MULTIPLE == 0),
        key=lambda size: sum(-(-count // size) for count in counts) * (size * code_bytes + group_bytes),
    )


def stack(parts: Sequence[Coded]) -> Coded:
    """One matrix with the outputs of all. Each part `joins` the first."""
    fields = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("codes", "scales", "zeros")}
    return replace(parts[0], codes=fields["codes"], scales=fields["scales"], zeros=fields["zeros"])


def round_to_nearest(weight: Tensor, kind: Kind) -> Coded:
    """To 8 bits, with a scale for each output."""
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
    peaks = torch.maximum(weight.amax(1, keepdim=True), -weight.amin(1, keepdim=True)).float()
    scales = (peaks / (448 if kind == "fp8" else 127)).clamp(min=1e-30)
    for target, rows, scale in zip(codes.split(1024), weight.split(1024), scales.split(1024), strict=True):
        scaled = rows / scale
        target.copy_(scaled.to(torch.float8_e4m3fn).view(torch.uint8) if kind == "fp8" else scaled.round_() + 128)
    zeros = torch.full_like(scales, MIDPOINTS[kind], dtype=torch.uint8)
    return Coded(kind, codes, scales, zeros, torch.zeros(weight.shape[1], dtype=torch.int64, device=weight.device))
