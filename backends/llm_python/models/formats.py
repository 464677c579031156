"""Reads one layer's matrix as GPTQ, AWQ, FP8 or compressed-tensors stores it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead_kernels.quantized import MIDPOINTS, Kind
from llm_python.contract.errors import SetupError
from llm_python.models.checkpoint import FLOATS, Checkpoint
from llm_python.models.coded import Coded
from llm_python.models.quantization import Quantization

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where, in a word, AWQ keeps each of eight consecutive outputs."""


def read_coded(
    checkpoint: Checkpoint, scheme: Quantization, name: str, shape: tuple[int, int], device: torch.device
) -> Coded | None:
    """None for a layer that the quantiser left alone. `shape` is [out, in]."""
    layer = _Layer(checkpoint, scheme, name, *shape, device)
    if layer.has("qweight"):
        return layer.awq() if scheme.method == "awq" else layer.gptq()
    if layer.has("weight_packed"):
        return layer.packed()
    return layer.bytewise() if layer.has("weight_scale") or layer.has("weight_scale_inv") else None


def _unpack(words: Tensor, kind: Kind) -> Tensor:
    """int32 [rows, n] to the codes in each word, lowest first."""
    octets: Tensor = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(1) if kind == "int4" else octets


def _words(codes: int, kind: Kind) -> int:
    return -(-codes // (8 if kind == "int4" else 4))


@dataclass(frozen=True)
class _Layer:
    checkpoint: Checkpoint
    scheme: Quantization
    name: str
    outputs: int
    inputs: int
    device: torch.device

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint

    def gptq(self) -> Coded:
        kind = self._kind("qweight", 0)
        codes = _unpack(self._read("qweight", _words(self.inputs, kind), self.outputs).T, kind)
        scales = self._read("scales", None, self.outputs, dtypes=FLOATS)
        zeros = self._read("qzeros", len(scales), _words(self.outputs, kind))
        if self.scheme.method == "gptq":  # the first version stores each zero less one, borrowing within the word
            zeros = zeros + (0x11111111 if kind == "int4" else 0x01010101)
        return self._coded(kind, codes, scales.T, _unpack(zeros, kind).T, "g_idx")

    def awq(self) -> Coded:
        def unpacked(part: str, rows: int) -> Tensor:
            nibbles: Tensor = _unpack(self._read(part, rows, _words(self.outputs, "int4")), "int4").unflatten(
                1, (-1, 8)
            )
            return nibbles[..., _AWQ_NIBBLES].flatten(1).T

        scales = self._read("scales", None, self.outputs, dtypes=FLOATS)
        return self._coded("int4", unpacked("qweight", self.inputs), scales.T, unpacked("qzeros", len(scales)), "g_idx")

    def packed(self) -> Coded:
        kind, scales, zeros = self._kind("weight_packed", 1), self._scales(), None
        codes = _unpack(self._read("weight_packed", self.outputs, _words(self.inputs, kind)), kind)
        if self.has("weight_zero_point"):
            zeros = _unpack(self._read("weight_zero_point", _words(self.outputs, kind), scales.shape[1]).T, kind).T
        return self._coded(kind, codes, scales, zeros, "weight_g_idx")

    def bytewise(self) -> Coded:
        stored = self._read("weight", self.outputs, self.inputs, dtypes=(torch.int8, torch.float8_e4m3fn))
        codes, scales, zeros = stored.view(torch.uint8), self._scales(), None
        if stored.dtype != torch.int8:
            if (codes & 127 == 127).any():
                raise SetupError(f"the tensor {self.name}.weight holds NaN")
            return self._coded(
                "fp8", codes, 1 / scales.float() if self.scheme.divides else scales, None, "weight_g_idx"
            )
        if self.has("weight_zero_point"):
            zeros = self._matrix("weight_zero_point", (torch.int8,)).view(torch.uint8) ^ 128
        return self._coded("int8", codes ^ 128, scales, zeros, "weight_g_idx")

    def _coded(self, kind: Kind, codes: Tensor, scales: Tensor, zeros: Tensor | None, group_index: str) -> Coded:
        rows, count = scales.shape
        height, width = self._block(rows, count)
        groups = torch.arange(self.inputs, device=self.device) // width
        if self.has(group_index):
            groups = self._read(group_index, self.inputs, dtypes=(torch.int32, torch.int64)).long()
            if groups.min() < 0 or groups.max() >= count:
                raise SetupError(f"the tensor {self.name}.{group_index} names groups outside 0 to {count - 1}")
        if zeros is None:
            zeros = torch.full_like(scales, MIDPOINTS[kind], dtype=torch.uint8)
        block = torch.arange(self.outputs, device=self.device) // height
        return Coded(kind, codes[:, : self.inputs], scales[block], zeros[block], groups)

    def _block(self, rows: int, groups: int) -> tuple[int, int]:
        """The outputs and inputs under one scale. Only the config can tell where blocks do not divide the matrix."""
        for height, width in self.scheme.blocks:
            if width > 0 and (-(-self.outputs // height), -(-self.inputs // width)) == (rows, groups):
                return height, width
        if not rows * groups or self.outputs % rows or self.inputs % groups:
            raise SetupError(f"{self.name} is {[self.outputs, self.inputs]}, which {[rows, groups]} scales do not fit")
        return self.outputs // rows, self.inputs // groups

    def _kind(self, part: str, axis: int) -> Kind:
        """From the shape, since a config may give single layers another width."""
        stored = self.checkpoint.shape(f"{self.name}.{part}")
        return "int8" if stored[axis : axis + 1] == [_words(self.inputs, "int8")] else "int4"

    def _scales(self) -> Tensor:
        return self._matrix("weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale", FLOATS)

    def _matrix(self, part: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """One number or one for each output may be stored with fewer axes."""
        shape = self.checkpoint.shape(f"{self.name}.{part}")[:2]
        return self._read(part, *shape, dtypes=dtypes).reshape([*shape, 1, 1][:2])

    def _read(self, part: str, *shape: int | None, dtypes: tuple[torch.dtype, ...] = (torch.int32,)) -> Tensor:
        return self.checkpoint.read(f"{self.name}.{part}", shape, dtypes).to(self.device)
