"""RoPE, the KV write and causal attention over a paged cache of [slots, kv_heads, head_size], a sequence at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch, activation_dtype


class Attention:
    def __init__(self, layer: AttentionLayer) -> None:
        self.layer = layer
        device = layer.rope.device
        shape = (layer.blocks * BLOCK_SIZE, layer.kv_heads, layer.head_size)
        self.keys = torch.empty(shape, dtype=activation_dtype(layer.dtype, device), device=device)
        self.values = torch.empty_like(self.keys)
        self.cache_bytes = 2 * self.keys.nbytes
        served = [kv for kv, (first, end) in enumerate(pairwise(layer.head_starts)) for _ in range(first, end)]
        self.kv_of_head = torch.tensor(served, device=device)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        layer = self.layer
        heads = qkv.unflatten(1, (-1, layer.head_size))
        q, k, v = heads.split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        q = self._rotate(q, 0, batch.positions).to(qkv.dtype)
        self.keys[batch.slots] = self._rotate(k, 1, batch.positions).to(qkv.dtype)
        self.values[batch.slots] = v

        out = torch.empty_like(q)
        positions, _, starts, _ = batch.host
        for table, (first, end) in zip(batch.block_tables, pairwise(starts.tolist()), strict=True):
            oldest = max(0, int(positions[first]) - layer.window + 1)
            seen = torch.arange(oldest, int(positions[end - 1]) + 1, device=q.device)
            slots = table[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
            age = batch.positions[first:end, None] - seen
            k, v = (cache[slots][:, self.kv_of_head].transpose(0, 1) for cache in (self.keys, self.values))
            out[first:end] = self._attend(q[first:end].transpose(0, 1), k, v, age).transpose(0, 1)
        return out.flatten(1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, age: Tensor) -> Tensor:
        """q, k and v are [heads, positions, head_size], and `age` is each key's distance from each query."""
        layer = self.layer
        visible = (age >= 0) & (age < layer.window)
        if not layer.soft_cap and layer.alibi is None:
            return functional.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=layer.scale)[0]
        scores = q.float() @ k.float().mT * layer.scale
        if layer.soft_cap:
            scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
        if layer.alibi is not None:
            scores -= layer.alibi[:, None, None] * age
        return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v

    def _rotate(self, x: Tensor, norm: int, positions: Tensor) -> Tensor:
        layer = self.layer
        x = x.float()
        if layer.head_norms is not None:
            x = functional.rms_norm(x, [layer.head_size], layer.head_norms[norm].float(), layer.eps)
        half = layer.rope.shape[1] // 2
        cos, sin = layer.rope[positions, None, :half], layer.rope[positions, None, half:]
        low, high, rest = x.split([half, half, layer.head_size - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
