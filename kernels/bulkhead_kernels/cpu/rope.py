"""Head norms, RoPE and the KV write, fused, for one row of qkv [rows, (heads + 2 * kv_heads) * head_size]."""

from bulkhead_kernels.cpu.cache import Cache, put
from bulkhead_kernels.cpu.host import Array, routine
from bulkhead_kernels.cpu.norm import inverse_deviation
from bulkhead_kernels.cpu.pointer import Pointer, at
from bulkhead_kernels.cpu.vector import LANES, load, store


@routine
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    upper = at(head, half)
    for i in range(0, half, LANES):
        cos, sin = load(angles, i, half, 0.0), load(at(angles, half), i, half, 0.0)
        low, high = load(head, i, half, 0.0), load(upper, i, half, 0.0)
        store(head, i, half, low * cos - high * sin)
        store(upper, i, half, high * cos + low * sin)


@routine
def rotate_and_cache(
    qkv: Array, row: int, position: int, slot: int, cache: Cache, rope: Array, norms: Array, eps: float
) -> None:
    """Rotates the row's queries and keys in place, and puts its keys and values in the cache."""
    kv_heads, size = cache[0].shape[1], norms.shape[1]
    heads = qkv.shape[1] // size - 2 * kv_heads
    first = at(qkv, row * qkv.shape[1])
    for number in range(heads + kv_heads):
        head = at(first, number * size)
        if len(norms):
            scale = inverse_deviation(head, size, 0.0, eps)
            weight = at(norms, size * (number >= heads))
            for i in range(0, size, LANES):
                store(head, i, size, load(head, i, size, 0.0) * scale * load(weight, i, size, 0.0))
        _rotate(head, at(rope, position * rope.shape[1]), rope.shape[1] // 2)
    for kv in range(kv_heads):
        put(cache, slot, kv, at(first, (heads + kv) * size), at(first, (heads + kv_heads + kv) * size), size)
