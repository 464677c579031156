"""The one decoder. It knows neither families nor checkpoints: `loading` hands it ops that hold this rank's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bulkhead_kernels.ops import Attention, Batch, Linear, Norm


class Ranks(Protocol):
    def sum(self, part: Tensor) -> Tensor:
        """The sum of every rank's part."""

    def join(self, part: Tensor, width: int) -> Tensor:
        """Every rank's share of `width` columns, side by side."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    ranks: Ranks
    vocabulary: range  # this rank's rows of the embedding and the head
    width: int  # all ranks' rows
    embedding: Linear
    positions: Linear | None
    layers: list[Layer]
    activate: Callable[[Tensor], Tensor]
    parallel: bool
    final_norm: Norm
    head: Linear

    def forward(self, batch: Batch, cache: list[Attention]) -> Tensor:
        """The last hidden state of each row. `delta` is what the next norm has to add to the residual."""
        residual = self._embed(batch.tokens)
        delta = self.positions.rows(batch.positions) if self.positions else None
        for layer, attention in zip(self.layers, cache, strict=True):
            attended = layer.out(attention(layer.qkv(layer.attention_norm(delta, residual)), batch))
            x = layer.mlp_norm(None if self.parallel else self.ranks.sum(attended), residual)
            mixed = layer.down(self.activate(layer.up(x)))
            delta = self.ranks.sum(attended + mixed if self.parallel else mixed)
        return self.final_norm(delta, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.join(self.head(hidden), self.width).float()

    def _embed(self, tokens: Tensor) -> Tensor:
        if len(self.vocabulary) == self.width:
            return self.embedding.rows(tokens)
        local = tokens - self.vocabulary.start
        held = local.clamp(0, len(self.vocabulary) - 1)
        return self.ranks.sum(torch.where((held == local)[:, None], self.embedding.rows(held), 0))
