"""What the decoder and the sampler may ask of a module of kernels.

Activations are contiguous [rows, features], float32 on a CPU and of the weights' dtype on a GPU. A row is one token.
An op that holds weights is built once, at load, and may lay them out as it likes.
"""

import dataclasses
import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead_kernels.quantized import Quantized

BLOCK_SIZE = 32
"""Tokens in one block of the KV cache."""

REFERENCE = "bulkhead_kernels.reference"

Indexes = NDArray[np.int64]
ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]


def activation_dtype(weights: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else weights


@dataclass(frozen=True)
class Batch:
    """The rows of one step. Sequence s owns rows starts[s] to starts[s + 1], at consecutive positions. All int64."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * BLOCK_SIZE + offset, where the row's key and value go
    starts: Tensor  # [sequences + 1]
    block_tables: Tensor  # [sequences, most blocks]

    @cached_property
    def host(self) -> tuple[Indexes, Indexes, Indexes, Indexes]:
        """positions, slots, starts and block_tables as arrays, converted once for all layers."""
        tensors = (self.positions, self.slots, self.starts, self.block_tables)
        positions, slots, starts, block_tables = (tensor.cpu().numpy() for tensor in tensors)
        return positions, slots, starts, block_tables


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's attention on one rank. KV head k serves query heads head_starts[k] to head_starts[k + 1]."""

    head_starts: tuple[int, ...]
    head_size: int
    scale: float
    window: int  # a row sees this many positions, its own included
    rope: Tensor  # [positions, rotated dimensions] float32: cosines, then sines. Zero columns for no RoPE.
    head_norms: Tensor | None  # [2, head_size]: RMS norm weights for queries and keys; may be float32
    eps: float
    blocks: int
    dtype: torch.dtype  # of the weights
    soft_cap: float = 0.0  # unless 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    alibi: Tensor | None = None  # [heads] float32: then a score loses its head's slope times the key's distance

    @property
    def heads(self) -> int:
        return self.head_starts[-1]

    @property
    def kv_heads(self) -> int:
        return len(self.head_starts) - 1


@dataclass(frozen=True)
class Draw:
    """How each row is sampled. Every tensor is [rows]."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int64; 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    typical_p: Tensor  # float32; 1 is off
    key: Tensor  # int64: with a token's id, all that its noise depends on


class Linear(Protocol):
    weight_bytes: int

    def __call__(self, x: Tensor) -> Tensor:
        """x @ weight.T + bias."""

    def rows(self, ids: Tensor) -> Tensor:
        """weight[ids], as activations, so that a tied embedding is stored once. Never asked of quantised weights."""


class Norm(Protocol):
    def __call__(self, delta: Tensor | None, residual: Tensor) -> Tensor:
        """Adds delta to residual in place, and returns the norm of the sum."""


class Attention(Protocol):
    cache_bytes: int

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[rows, (heads + 2 * kv_heads) * head_size] to [rows, heads * head_size]. May overwrite qkv.

        Every row's key and value are cached before any row attends, so sequences may share blocks filled in this step.
        """


MakeLinear = Callable[[Tensor | Quantized, Tensor | None], Linear]  # weight [out, in], bias [out]


@dataclass(frozen=True)
class Extras:
    """What a module may add to its Linear, under the name EXTRAS."""

    projection: MakeLinear  # for layers: its rows are never asked for, and it may compute to 16-bit precision
    coarse: bool = False  # whether it wants `Quantized.coarse`, where that is allowed
    make_governor: Callable[[], Callable[[], None]] | None = None  # of what is called before each step


@dataclass(frozen=True)
class Ops:
    """A module of kernels exports some or all of these names."""

    Linear: MakeLinear
    Norm: Callable[[Tensor, Tensor | None, float, bool], Norm]  # weight (may be float32), bias, eps, subtract the mean
    Attention: Callable[[AttentionLayer], Attention]
    activate: Callable[[Tensor, ActivationKind, bool], Tensor]  # when gated, f(first half) * second half
    sample: Callable[[Tensor, int, Draw], Tensor]  # see reference.sampling
    log_probs: Callable[[Tensor, int, Tensor, int], tuple[Tensor, Tensor, Tensor]]  # see reference.scoring
    extras: Extras


OP_NAMES = tuple(field.name for field in dataclasses.fields(Ops) if field.name != "extras")


def load_ops(module: str, replaced: Collection[str] = ()) -> Ops:
    """The ops of a module. The reference stands in for those that it lacks, and for those in `replaced`."""
    tuned, reference = importlib.import_module(module), importlib.import_module(REFERENCE)
    source = {name: tuned if hasattr(tuned, name) and name not in replaced else reference for name in OP_NAMES}
    ops = {name: getattr(source[name], name) for name in OP_NAMES}
    return Ops(**ops, extras=getattr(source["Linear"], "EXTRAS", Extras(ops["Linear"])))
