"""Head norms, RoPE and the KV write, fused, for one row of qkv [rows, (heads + 2 * kv_heads) * head_size]."""

import numpy as np

from bulkhead_kernels.cpu.host import Array, routine
from bulkhead_kernels.cpu.norm import inverse_deviation
from bulkhead_kernels.cpu.pointer import Pointer, at, write
from bulkhead_kernels.cpu.vector import LANES, largest_magnitude, load, store
from bulkhead_kernels.ops import BLOCK_SIZE

Cache = tuple[Array, Array, Array]
"""Keys, their scales, and values, laid out as `attention` says."""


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
    keys, key_scales, values = cache
    _, kv_heads, size, _ = keys.shape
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

    block, offset = divmod(slot, BLOCK_SIZE)
    for kv in range(kv_heads):
        page = block * kv_heads + kv
        key, value = at(first, (heads + kv) * size), at(first, (heads + kv_heads + kv) * size)
        key_column = at(keys, page * size * BLOCK_SIZE + offset)
        value_row = at(values, (page * BLOCK_SIZE + offset) * values.shape[3])
        unit = largest_magnitude(key, size) / np.float32(32766) + np.float32(1e-30)
        key_scales[block, kv, offset] = unit
        inverse = np.float32(1) / unit
        for i in range(size):
            write(key_column, i * BLOCK_SIZE, key[i] * inverse)
        for i in range(size):
            write(value_row, i, value[i])
