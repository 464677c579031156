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


class Projection(Protocol):
    weight_bytes: int

    def __call__(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    out: Projection
    attention_post_norm: Norm | None
    mlp_norm: Norm | None  # without one, the MLP reads what attention read
    up: Projection
    down: Projection
    mlp_post_norm: Norm | None


@dataclass(frozen=True)
class Decoder:
    ranks: Ranks
    vocabulary: range  # this rank's rows of the embedding and the head
    width: int  # all ranks' rows
    embedding: Linear
    embedding_scale: float
    embedding_norm: Norm | None
    positions: Linear | None
    layers: list[Layer]
    activate: Callable[[Tensor], Tensor]
    parallel: bool
    final_norm: Norm
    head: Projection
    cap: Callable[[Tensor], Tensor] | None

    @property
    def weight_bytes(self) -> int:
        """Of this rank's matrices."""
        inner = [matrix for layer in self.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
        held = {id(matrix): matrix for matrix in (self.embedding, self.positions, self.head, *inner)}
        return sum(matrix.weight_bytes for matrix in held.values() if matrix)

    def forward(
        self,
        batch: Batch,
        cache: list[Attention],
        images: tuple[Tensor, Tensor] | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The last hidden state of each row, or of the `wanted` ones: the others end with their last key and value.

        `images` names rows, and gives what stands for their tokens' embeddings. `delta` is what the next norm has to
        add to the residual.
        """
        residual = self._embed(batch.tokens)
        if self.embedding_scale != 1:
            residual *= self.embedding_scale
        if images:
            residual.index_copy_(0, *images)
        residual = _normed(self.embedding_norm, residual)
        delta = self.positions.rows(batch.positions) if self.positions else None
        for layer, attention in zip(self.layers, cache, strict=True):
            x = layer.attention_norm(delta, residual)
            attended = attention(layer.qkv(x), batch)
            if wanted is not None and layer is self.layers[-1]:
                attended, x, residual = attended[wanted], x[wanted], residual[wanted]
                if not len(wanted):
                    return residual
            attended = layer.out(attended)
            if layer.mlp_norm:
                delta = None if self.parallel else _normed(layer.attention_post_norm, self.ranks.sum(attended))
                x = layer.mlp_norm(delta, residual)
            mixed = layer.down(self.activate(layer.up(x)))
            delta = _normed(layer.mlp_post_norm, self.ranks.sum(attended + mixed if self.parallel else mixed))
        return self.final_norm(delta, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        return self.ranks.join(self.cap(logits) if self.cap else logits, self.width).float()

    def _embed(self, tokens: Tensor) -> Tensor:
        if len(self.vocabulary) == self.width:
            return self.embedding.rows(tokens)
        local = tokens - self.vocabulary.start
        held = local.clamp(0, len(self.vocabulary) - 1)
        return self.ranks.sum(torch.where((held == local)[:, None], self.embedding.rows(held), 0))


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return norm(None, x) if norm else x
