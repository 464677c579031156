"""Head norms, RoPE and the KV write, in one pass over qkv [rows, heads + 2 * kv_heads, head_size].

Queries go to [rows, heads, head_size], and keys and values to caches of [slots, kv_heads, head_size].
"""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, padded, tiles
from bulkhead_kernels.ops import AttentionLayer, Batch

_HEADS = 8


def rotate_and_cache(layer: AttentionLayer, qkv: Tensor, batch: Batch, keys: Tensor, values: Tensor) -> Tensor:
    """Returns the queries."""
    queries = qkv.new_empty((len(qkv), layer.heads * layer.head_size))
    half = layer.rope.shape[1] // 2
    _rotate_and_cache[len(qkv), tiles(layer.heads + 2 * layer.kv_heads, _HEADS)](
        queries, keys, values, qkv, batch.positions, batch.slots, layer.rope if half else None, layer.head_norms,
        layer.heads, layer.kv_heads, float(layer.eps),
        layer.head_size, half, padded(layer.head_size), _HEADS,
    )  # fmt: skip
    return queries


@kernel("positions", "slots", "heads", "kv_heads")
def _rotate_and_cache(
    queries: tensor, keys: tensor, values: tensor, qkv: tensor, positions: tensor, slots: tensor, rope: tensor,
    norms: tensor, heads: tensor, kv_heads: tensor, eps: tensor,
    SIZE: constexpr, HALF: constexpr, PADDED: constexpr, HEADS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dim = tl.arange(0, PADDED)[None, :]
    inside = (head < heads + 2 * kv_heads) & (dim < SIZE)
    is_query, is_value = head < heads, head >= heads + kv_heads
    source = qkv + (row * (heads + 2 * kv_heads) + head) * SIZE
    given = tl.load(source + dim, inside, 0.0)

    x = given.to(tl.float32)
    if norms is not None:
        weights = norms + tl.where(is_query, 0, SIZE)
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x = x * shrink * tl.load(weights + dim, inside, 0.0).to(tl.float32)
    if rope is not None:
        turns = dim < 2 * HALF
        partner = (dim + HALF) % (2 * HALF)
        y = tl.load(source + partner, inside & turns, 0.0).to(tl.float32)
        if norms is not None:
            y = y * shrink * tl.load(weights + partner, inside & turns, 0.0).to(tl.float32)
        angle = rope + tl.load(positions + row) * (2 * HALF) + dim % HALF
        x = x * tl.load(angle, turns, 1.0) + tl.where(dim < HALF, -y, y) * tl.load(angle + HALF, turns, 0.0)

    kv_head = head - tl.where(is_value, heads + kv_heads, heads)
    place = (tl.load(slots + row) * kv_heads + kv_head) * SIZE + dim
    tl.store(queries + (row * heads + head) * SIZE + dim, x, inside & is_query)
    tl.store(keys + place, x, inside & ~is_query & ~is_value)
    tl.store(values + place, given, inside & is_value)
