"""Builds one rank's decoder from a checkpoint. Sharding is a transform at load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead_kernels.ops import AttentionLayer, Linear, Norm, Ops
from llm_python.models.architecture import Architecture, Rope
from llm_python.models.checkpoint import Checkpoint
from llm_python.models.decoder import Decoder, Layer, Ranks
from llm_python.models.shard import Shard

Part = tuple[str, int, Sequence[range]]
"""A stored layer's name, its number of outputs, and those that this rank computes."""


def _scaled(span: range, size: int, offset: int = 0) -> range:
    return range(span.start * size + offset, span.stop * size + offset)


@dataclass(frozen=True)
class Loader:
    model: Architecture
    shard: Shard
    checkpoint: Checkpoint
    ops: Ops
    dtype: torch.dtype
    device: torch.device
    on_progress: Callable[[float], None]

    def decoder(self, ranks: Ranks) -> Decoder:
        model, family, activate = self.model, self.model.family, self.ops.activate
        kind, gated = model.activation, family.gated
        embedding, head = self._embedding_and_head()
        positions = None
        if family.positions:
            table = self._read(f"{family.positions}.weight", (model.positions, model.hidden_size))
            positions = self.ops.Linear(table, None)
        return Decoder(
            ranks=ranks,
            vocabulary=self.shard.vocabulary,
            width=model.embedding_rows,
            embedding=embedding,
            positions=positions,
            layers=[self._layer(family.layer.format(number)) for number in range(len(model.layers))],
            activate=lambda x: activate(x, kind, gated),
            parallel=model.parallel,
            final_norm=self._norm(family.final_norm),
            head=head,
        )

    def head_norms(self) -> list[Tensor | None]:
        family, size = self.model.family, (self.model.head_size,)
        layers = [family.layer.format(number) for number in range(len(self.model.layers))]
        norms = [[self._read(f"{layer}{name}.weight", size) for name in family.head_norms] for layer in layers]
        return [torch.stack(pair) if pair else None for pair in norms]

    def _embedding_and_head(self) -> tuple[Linear, Linear]:
        """A tied pair may be stored under either name, or both. Two that differ stay apart, as in transformers."""
        names = [f"{name}.weight" for name in (self.model.family.embedding, self.model.family.head)]
        if self.model.tied:
            names = [name for name in names if name in self.checkpoint] or names
        shape = (self.model.embedding_rows, self.model.hidden_size)
        tables = [self._read(name, shape, [self.shard.vocabulary]) for name in names]
        embedding = self.ops.Linear(tables[0], None)
        shared = len(tables) == 1 or (self.model.tied and torch.equal(*tables))
        return embedding, embedding if shared else self.ops.Linear(tables[1], None)

    def _layer(self, layer: str) -> Layer:
        model, family, shard = self.model, self.model.family, self.shard
        heads = _scaled(shard.heads, model.head_size)
        return Layer(
            attention_norm=self._norm(layer + family.attention_norm),
            qkv=self._by_outputs(layer, self._qkv_parts(), model.qkv_bias),
            out=self._by_inputs(layer + family.out, model.heads * model.head_size, heads, model.out_bias),
            mlp_norm=self._norm(layer + family.mlp_norm),
            up=self._by_outputs(layer, [(name, model.mlp_size, [shard.mlp]) for name in family.up], model.mlp_bias),
            down=self._by_inputs(layer + family.down, model.mlp_size, shard.mlp, model.mlp_bias),
        )

    def _qkv_parts(self) -> list[Part]:
        model, names, size = self.model, self.model.family.qkv, self.model.head_size
        held = (self.shard.heads, self.shard.kv_heads, self.shard.kv_heads)
        widths = (model.heads * size, model.kv_heads * size, model.kv_heads * size)
        if len(names) == 3:
            return [(name, width, [_scaled(span, size)]) for name, width, span in zip(names, widths, held, strict=True)]
        if model.family.fused_qkv == "stacked":
            spans = [_scaled(span, size, sum(widths[:kind])) for kind, span in enumerate(held)]
        else:
            spans = [_scaled(range(1), size, (3 * head + kind) * size) for kind in range(3) for head in held[kind]]
        return [(names[0], sum(widths), spans)]

    def _by_outputs(self, layer: str, parts: list[Part], has_bias: bool) -> Linear:
        """One product that gives this rank's outputs of several stored layers."""
        hidden = self.model.hidden_size
        weight = torch.cat([self._matrix(layer + name, (width, hidden), spans, 0) for name, width, spans in parts])
        biases = [self._read(f"{layer}{name}.bias", (width,), spans) for name, width, spans in parts if has_bias]
        return self.ops.Linear(weight, torch.cat(biases) if biases else None)

    def _by_inputs(self, name: str, inputs: int, span: range, has_bias: bool) -> Linear:
        """A product over this rank's inputs. The ranks' results are summed, so only the first adds the bias."""
        hidden = self.model.hidden_size
        bias = self._read(f"{name}.bias", (hidden,)) if has_bias else None
        return self.ops.Linear(self._matrix(name, (hidden, inputs), [span], 1), None if self.shard.rank else bias)

    def _matrix(self, name: str, shape: tuple[int, int], spans: Sequence[range], axis: int) -> Tensor:
        if self.model.family.transposed:
            return self._read(f"{name}.weight", shape[::-1], spans, 1 - axis).T
        return self._read(f"{name}.weight", shape, spans, axis)

    def _norm(self, name: str) -> Norm:
        size, centered = (self.model.hidden_size,), self.model.family.layer_norm
        bias = self._read(f"{name}.bias", size) if centered else None
        return self.ops.Norm(self._read(f"{name}.weight", size), bias, self.model.eps, centered)

    def _read(self, name: str, shape: Sequence[int], spans: Sequence[range] = (), axis: int = 0) -> Tensor:
        tensor = self.checkpoint.read(name, shape, spans, axis).to(self.device, self.dtype)
        self.on_progress(self.checkpoint.share_read)
        return tensor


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
        )
        for kind, norms in zip(model.layers, head_norms, strict=False)
    ]


def _rope_table(rope: Rope, positions: int) -> Tensor:
    """Angles are rounded to float32 as in training. Cosines are taken in float64, to be the same on any thread."""
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies)).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude).float()
