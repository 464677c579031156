"""The KV cache, laid out so that a page is the right-hand side of `tile.multiply`.

Pages are [blocks, kv_heads, 2, BLOCK_SIZE * head_size rounded up to a run]: the keys in panels of positions, then the
values in panels of features. Each key and value is held as multiples of a unit of its own, and the units are [blocks,
kv_heads, 2, BLOCK_SIZE]. For 16-bit weights the multiples are int16. That is finer than float16 where it matters, since
keys often have a few huge components: as float16 they put pythia-160m's log probabilities off by 0.03.
"""

import numpy as np
import torch

from bulkhead_kernels.cpu.host import PANEL, Array, routine, storage
from bulkhead_kernels.cpu.pointer import Pointer, at, prefetch, write
from bulkhead_kernels.cpu.turns import RUN
from bulkhead_kernels.cpu.vector import LANES, load, store, unit_of
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer

Cache = tuple[Array, Array]
"""The pages and the units."""
Span = tuple[Pointer, int, int, int]
"""A block table, a KV head, the first position, which starts a block, and the end position."""

KEY_LENGTH, QUERY_LENGTH = 82000.0, 26100.0
"""The most units in their Euclidean lengths, whose product bounds a score, and fits int32.

A key needs more: a query's error, times what all keys have in common, shifts every score alike.
"""

assert RUN == BLOCK_SIZE  # a panel of a page's values is one run


def make_cache(layer: AttentionLayer) -> Cache:
    halves, padded = (layer.blocks, layer.kv_heads, 2), layer.head_size + -layer.head_size % RUN
    dtype = torch.float32 if layer.dtype == torch.float32 else torch.int16
    return storage((*halves, BLOCK_SIZE * padded), dtype)[1], storage((*halves, BLOCK_SIZE), torch.float32)[1]


@routine
def put(cache: Cache, slot: int, kv: int, key: Pointer, value: Pointer, size: int) -> None:
    pages, units = cache
    block, offset = divmod(slot, BLOCK_SIZE)
    half, odd = pages.shape[3], 4 // pages.itemsize - 1  # int16 lie in pairs, along the axis that is summed
    keys = at(pages, (block * pages.shape[1] + kv) * 2 * half)
    key_unit, value_unit = unit_of(key, size, KEY_LENGTH), unit_of(value, size, np.inf)
    units[block, kv, 0, offset], units[block, kv, 1, offset] = key_unit, value_unit

    column, inverse = (
        at(keys, offset // PANEL * (half // BLOCK_SIZE * PANEL) + (offset % PANEL << odd)),
        np.float32(1) / key_unit,
    )
    for i in range(size):
        write(column, (i & ~odd) * PANEL + (i & odd), key[i] * inverse)
    row, inverse = at(keys, half + (offset & ~odd) * PANEL + (offset & odd)), np.float32(1) / value_unit
    for i in range(size):
        write(row, i // PANEL * (BLOCK_SIZE * PANEL) + (i % PANEL << odd), value[i] * inverse)


@routine
def list_runs(places: Pointer, cache: Cache, span: Span) -> tuple[int, int]:
    """Writes the places of the span's keys and then of its values; returns where each list ends."""
    table, kv, first, end = span
    kv_heads, padded = cache[0].shape[1], cache[0].shape[3] // BLOCK_SIZE
    count, blocks, half = 0, range(first // BLOCK_SIZE, (end + BLOCK_SIZE - 1) // BLOCK_SIZE), padded // PANEL
    for position in range(first, end, PANEL):
        panel = (table[position // BLOCK_SIZE] * kv_heads + kv) * 2 * half + position % BLOCK_SIZE // PANEL * (
            padded // RUN
        )
        for run in range(padded // RUN):
            places[count] = panel + run
            count += 1
    keys = count
    for panel in range(half):
        for block in blocks:
            places[count] = (2 * (table[block] * kv_heads + kv) + 1) * half + panel
            count += 1
    for block in blocks:
        for i in range(0, 2 * BLOCK_SIZE, LANES):
            prefetch(at(cache[1], (table[block] * kv_heads + kv) * 2 * BLOCK_SIZE + i))
    return keys, count


@routine
def gather_units(of_keys: Pointer, of_values: Pointer, units: Array, span: Span) -> None:
    """Slots past the span's end hold whatever was there before, perhaps NaN. Their values get the unit 0."""
    table, kv, first, end = span
    for position in range(first, end, LANES):
        source = at(
            units, (table[position // BLOCK_SIZE] * units.shape[1] + kv) * 2 * BLOCK_SIZE + position % BLOCK_SIZE
        )
        store(at(of_keys, position - first), 0, LANES, load(source, 0, LANES, 0.0))
        store(at(of_values, position - first), 0, LANES, load(at(source, BLOCK_SIZE), 0, end - position, 0.0))
