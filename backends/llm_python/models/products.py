"""The matrices that one rank multiplies by. Sharding, fusing and quantising are transforms at load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bulkhead_kernels.quantized import Kind, Quantized
from llm_python.contract.errors import SetupError
from llm_python.models.architecture import Architecture
from llm_python.models.balance import balanced
from llm_python.models.checkpoint import Checkpoint
from llm_python.models.coded import Coded, Index, round_to_nearest, stack, take
from llm_python.models.formats import read_coded
from llm_python.models.shard import Shard

Part = tuple[str, int, Index]
"""A stored layer's name, its number of outputs, and those that this rank computes."""


class Product(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None


@dataclass(frozen=True)
class Products:
    """Each method gives one product, or several side by side if their layers were quantised in different ways."""

    model: Architecture
    shard: Shard
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    quantize: Kind | None
    coarse: bool = False  # whether the kernels want that

    def __post_init__(self) -> None:
        if self.quantize and self.model.quantization:
            raise SetupError(
                f"quantize is {self.quantize}, but the checkpoint is quantised already "
                f"({self.model.quantization.method}); leave the setting out"
            )

    def attention(self, layer: str) -> tuple[list[Product], list[Product]]:
        """qkv and out."""
        model, heads, size = self.model, self.shard.heads, self.model.head_size
        qkv = self._by_outputs(self._qkv_parts(layer), model.qkv_bias, layer + model.family.attention_norm)
        name = layer + model.family.out
        out = self._matrix(name, (model.hidden_size, model.heads * size))
        return qkv, self._by_inputs(name, out, range(heads.start * size, heads.stop * size), model.out_bias)

    def mlp(self, layer: str) -> tuple[list[Product], list[Product]]:
        """up and down."""
        model, family, size = self.model, self.model.family, self.model.mlp_size
        down = self._matrix(layer + family.down, (model.hidden_size, size))
        held: Index = self.shard.mlp
        if isinstance(down, Coded) and (down.groups.diff() < 0).any():
            # The MLP's units may come in any order. In act-order's, each rank gets whole groups and no gather.
            held = take(down.groups.argsort(stable=True), 0, held).cpu()
        parts: list[Part] = [(layer + name, size, held) for name in family.up]
        if family.gated and len(parts) == 1:
            units = take(torch.arange(size), 0, held)
            parts = [(parts[0][0], 2 * size, torch.cat([units, units + size]))]
        up = self._by_outputs(parts, model.mlp_bias, layer + (family.mlp_norm or family.attention_norm))
        return up, self._by_inputs(layer + family.down, down, held, model.mlp_bias)

    @property
    def table_names(self) -> list[str]:
        """The embedding's, then the head's. A tied pair may be stored under either name, or both."""
        names = [self.model.family.embedding, self.model.family.head]
        return [name for name in names if self.model.tied and self.checkpoint.has_layer(name)] or names

    def head(self) -> list[Product]:
        """It is not rounded to FP8, which keeps too few digits for logits."""
        model, rows, name = self.model, self.shard.vocabulary, self.table_names[-1]
        matrix = self.stored(name, (model.embedding_rows, model.hidden_size))
        if isinstance(matrix, Tensor) and self.quantize == "int8" and not self._balances:
            matrix, held = round_to_nearest(take(matrix, 0, rows).to(self.device), "int8"), range(len(rows))
        else:
            held = rows
        bias = self._bias(model.family.head, model.embedding_rows, rows, model.family.head_bias)
        return [Product(self._finished([_take(matrix, 0, held)], model.family.final_norm, is_head=True), bias)]

    def norm(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias of a norm of the hidden state."""
        size = self.model.hidden_size
        bias = self._bias(name, size, range(size), True) if self.model.family.layer_norm else None
        return self.norm_weight(name, size), bias

    def norm_weight(self, name: str, size: int) -> Tensor:
        weight = self.checkpoint.read(f"{name}.weight", (size,)).to(self.device, self.dtype)
        return weight.float() + 1 if self.model.family.norms_add_one else weight

    def stored(self, name: str, shape: tuple[int, int], transposed: bool = False) -> Tensor | Coded:
        scheme = self.model.quantization
        if scheme and (coded := read_coded(self.checkpoint, scheme, name, shape, self.device)):
            return coded
        weight = self.checkpoint.read(f"{name}.weight", shape[::-1] if transposed else shape)
        return weight.T if transposed else weight

    @property
    def _balances(self) -> bool:
        """Then a matrix is rounded last, once it has been cut and joined."""
        return self.coarse and self.quantize == "int8" and self.dtype != torch.float32

    def _matrix(self, name: str, shape: tuple[int, int]) -> Tensor | Coded:
        matrix = self.stored(name, shape, self.model.family.transposed)
        if isinstance(matrix, Tensor) and self.quantize and not self._balances:
            return round_to_nearest(matrix.to(self.device), self.quantize)
        return matrix

    def _qkv_parts(self, layer: str) -> list[Part]:
        model, family, size = self.model, self.model.family, self.model.head_size
        counts = (model.heads, model.kv_heads, model.kv_heads)
        held = [torch.tensor(span) for span in (self.shard.heads, self.shard.kv_heads, self.shard.kv_heads)]
        if len(family.qkv) == 1 and family.fused_qkv == "stacked":
            held = [heads + sum(counts[:kind]) for kind, heads in enumerate(held)]
        elif len(family.qkv) == 1:
            group = model.heads // model.kv_heads
            held = [held[0] + held[0] // group * 2, held[1] * (group + 2) + group, held[2] * (group + 2) + group + 1]

        plain = rotated = torch.arange(size)
        if family.interleaved_rope:  # a score does not change if its query and key are permuted alike
            end = 2 * len(model.layers[0].rope.frequencies)
            rotated = torch.cat([plain[0:end:2], plain[1:end:2], plain[end:]])
        rows = [
            (heads[:, None] * size + within).flatten()
            for heads, within in zip(held, (rotated, rotated, plain), strict=True)
        ]
        if len(family.qkv) == 1:
            return [(layer + family.qkv[0], sum(counts) * size, torch.cat(rows))]
        return [(layer + name, n * size, index) for name, n, index in zip(family.qkv, counts, rows, strict=True)]

    def _by_outputs(self, parts: Sequence[Part], has_bias: bool, norm: str) -> list[Product]:
        """This rank's outputs of several stored layers, which follow that norm."""
        hidden = self.model.hidden_size
        matrices = [_take(self._matrix(name, (width, hidden)), 0, index) for name, width, index in parts]
        biases = [self._bias(*part, has_bias) for part in parts]
        if not all(_joins(matrices[0], matrix) for matrix in matrices[1:]):
            return [Product(self._finished([matrix]), bias) for matrix, bias in zip(matrices, biases, strict=True)]
        given = [bias for bias in biases if bias is not None]
        return [Product(self._finished(matrices, norm), torch.cat(given) if given else None)]

    def _by_inputs(self, name: str, matrix: Tensor | Coded, inputs: Index, has_bias: bool) -> list[Product]:
        """A product over this rank's inputs. The ranks' results are summed, so only the first adds the bias."""
        hidden = self.model.hidden_size
        bias = self._bias(name, hidden, range(hidden), has_bias)
        return [Product(self._finished([_take(matrix, 1, inputs)]), None if self.shard.rank else bias)]

    def _bias(self, name: str, width: int, index: Index, expected: bool) -> Tensor | None:
        name = f"{name}.bias"
        if expected:
            return take(self.checkpoint.read(name, (width,)), 0, index).to(self.device, self.dtype)
        # Early GPTQ tools gave every layer a bias of zeros.
        if self.model.quantization and name in self.checkpoint and self.checkpoint.read(name, (width,)).any():
            raise SetupError(f"the checkpoint has the tensor {name}, which its config does not call for")
        return None

    def _finished(
        self, matrices: Sequence[Tensor | Coded], norm: str | None = None, is_head: bool = False
    ) -> Tensor | Quantized:
        coded = [matrix for matrix in matrices if isinstance(matrix, Coded)]
        if coded:
            return stack(coded).packed(self.dtype)
        plain = [matrix.to(self.device, self.dtype) for matrix in matrices if isinstance(matrix, Tensor)]
        joined = plain[0] if len(plain) == 1 else torch.cat(plain)
        if not self._balances:
            return joined
        weight, bias = self.norm(norm) if norm else (torch.ones(joined.shape[1]), None)
        return balanced(joined, weight.float().abs() + (0 if bias is None else bias.abs()), self.dtype, is_head)


def _take(matrix: Tensor | Coded, axis: int, index: Index) -> Tensor | Coded:
    return matrix.take(axis, index) if isinstance(matrix, Coded) else take(matrix, axis, index)


def _joins(first: Tensor | Coded, second: Tensor | Coded) -> bool:
    if isinstance(first, Coded) and isinstance(second, Coded):
        return first.joins(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)
