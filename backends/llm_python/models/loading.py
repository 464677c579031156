"""Builds one rank's decoder from a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead_kernels.ops import AttentionLayer, Linear, Norm, Ops
from llm_python.models.architecture import Architecture, Rope
from llm_python.models.coded import take
from llm_python.models.decoder import Decoder, Layer, Projection, Ranks
from llm_python.models.products import Product, Products
from llm_python.models.shard import Shard


class _SideBySide:
    def __init__(self, parts: list[Linear]) -> None:
        self.parts = parts
        self.weight_bytes = sum(part.weight_bytes for part in parts)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)


@dataclass(frozen=True)
class Loader:
    products: Products
    ops: Ops
    on_progress: Callable[[float], None]

    @property
    def model(self) -> Architecture:
        return self.products.model

    def decoder(self, ranks: Ranks) -> Decoder:
        model, family, activate = self.model, self.model.family, self.ops.activate
        kind, gated, cap = model.activation, family.gated, model.logit_cap
        embedding, head = self._embedding_and_head()
        positions = None
        if family.positions:
            positions = self._table(family.positions, model.positions, range(model.positions))
        return Decoder(
            ranks=ranks,
            vocabulary=self.products.shard.vocabulary,
            width=model.embedding_rows,
            embedding=embedding,
            embedding_scale=model.hidden_size**0.5 if family.scaled_embedding else 1.0,
            embedding_norm=self._optional_norm("", family.embedding_norm),
            positions=positions,
            layers=[self._layer(family.layer.format(number)) for number in range(len(model.layers))],
            activate=lambda x: activate(x, kind, gated),
            parallel=model.parallel,
            final_norm=self._norm(family.final_norm),
            head=head,
            cap=(lambda logits: activate(logits / cap, "tanh", False) * cap) if cap else None,
        )

    def head_norms(self) -> list[Tensor | None]:
        family, size = self.model.family, self.model.head_size
        layers = [family.layer.format(number) for number in range(len(self.model.layers))]
        norms = [[self.products.norm_weight(layer + name, size) for name in family.head_norms] for layer in layers]
        return [torch.stack(pair) if pair else None for pair in norms]

    def _embedding_and_head(self) -> tuple[Linear, Projection]:
        """A tied pair whose two copies differ stays apart, as in transformers."""
        model, checkpoint, names = self.model, self.products.checkpoint, self.products.table_names
        embedding = self._table(names[0], model.embedding_rows, self.products.shard.vocabulary)
        (head,) = self.products.head()
        if model.tied and isinstance(head.weight, Tensor) and head.bias is None:
            pair = [checkpoint.read(f"{name}.weight", (None, None)) for name in names]
            if len(pair) == 1 or torch.equal(*pair):
                return embedding, embedding
        return embedding, self.ops.Linear(*head)

    def _table(self, name: str, length: int, rows: range) -> Linear:
        table = self.products.checkpoint.read(f"{name}.weight", (length, self.model.hidden_size))
        return self.ops.Linear(take(table, 0, rows).to(self.products.device, self.products.dtype), None)

    def _layer(self, layer: str) -> Layer:
        family = self.model.family
        qkv, out = map(self._linear, self.products.attention(layer))
        up, down = map(self._linear, self.products.mlp(layer))
        return Layer(
            attention_norm=self._norm(layer + family.attention_norm),
            qkv=qkv,
            out=out,
            attention_post_norm=self._optional_norm(layer, family.attention_post_norm),
            mlp_norm=self._optional_norm(layer, family.mlp_norm),
            up=up,
            down=down,
            mlp_post_norm=self._optional_norm(layer, family.mlp_post_norm),
        )

    def _linear(self, products: list[Product]) -> Projection:
        parts = [self.ops.extras.projection(*product) for product in products]
        self.on_progress(self.products.checkpoint.share_read)
        return parts[0] if len(parts) == 1 else _SideBySide(parts)

    def _optional_norm(self, layer: str, name: str | None) -> Norm | None:
        return self._norm(layer + name) if name else None

    def _norm(self, name: str) -> Norm:
        return self.ops.Norm(*self.products.norm(name), self.model.eps, self.model.family.layer_norm)


def attention_layers(
    model: Architecture,
    shard: Shard,
    head_norms: list[Tensor | None],
    context: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[AttentionLayer]:
    """Each layer's attention, with one block of cache until the pool has been sized."""
    tables = {rope: _rope_table(rope, context).to(device) for rope in {kind.rope for kind in model.layers}}
    slopes = take(_alibi_slopes(model.heads), 0, shard.heads).to(device) if model.family.alibi else None
    return [
        AttentionLayer(
            head_starts=shard.head_starts,
            head_size=model.head_size,
            scale=kind.scale,
            window=kind.window or context,
            rope=tables[kind.rope],
            head_norms=norms,
            eps=model.eps,
            blocks=1,
            dtype=dtype,
            soft_cap=model.attention_cap,
            alibi=slopes,
        )
        for kind, norms in zip(model.layers, head_norms, strict=False)
    ]


def _alibi_slopes(heads: int) -> Tensor:
    """A geometric series down to 1/256 for a power of two of the heads. The rest fall between those."""
    whole = 1 << heads.bit_length() - 1
    steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(heads - whole) + 0.5])
    return 2 ** (-8 * steps / whole)


def _rope_table(rope: Rope, positions: int) -> Tensor:
    """Angles are rounded to float32 as in training. Cosines are taken in float64, to be the same on any thread."""
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies)).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude).float()
