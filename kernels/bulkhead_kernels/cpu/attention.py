"""Paged causal attention, for prefill and decode alike.

Keys are cached as [blocks, kv_heads, head_size, BLOCK_SIZE] and values as [blocks, kv_heads, BLOCK_SIZE, head_size
rounded up to a panel], so that each page is the right-hand side of `tile.multiply`. A task is a few consecutive tokens
of one sequence with all the query heads of one KV head. Positions that a row must not see get a weight of exactly 0,
so the row's result does not depend on which others share its task.

For 16-bit weights, values are cached as float16, and keys as int16 with a scale for each. Keys often have a few huge
components: as float16 they put pythia-160m's log probabilities off by 0.03, and this way by 0.002.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import THREADS, Array, kernel, routine, signed, storage
from bulkhead_kernels.cpu.pointer import at, distance, take_next
from bulkhead_kernels.cpu.rope import Cache, rotate_and_cache
from bulkhead_kernels.cpu.tile import PANEL, multiply, prefetch
from bulkhead_kernels.cpu.vector import LANES, exponentiate, load, peak_of, store, tanh
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch

_TASK_ROWS = 36


class Attention:
    def __init__(self, layer: AttentionLayer) -> None:
        size, pages = layer.head_size, (layer.blocks, layer.kv_heads)
        wide = layer.dtype == torch.float32
        self.cache = (
            storage((*pages, size, BLOCK_SIZE), torch.float32 if wide else torch.int16)[1],
            storage((*pages, BLOCK_SIZE), torch.float32)[1],
            storage((*pages, BLOCK_SIZE, -(-size // PANEL) * PANEL), torch.float32 if wide else torch.float16)[1],
        )
        self.cache_bytes = sum(array.nbytes for array in self.cache)
        norms = torch.empty(0, size) if layer.head_norms is None else layer.head_norms.float()
        head_starts = np.array(layer.head_starts)
        group = int(np.diff(head_starts).max())
        # Both are applied to scores that have yet to be scaled.
        cap, slopes = layer.soft_cap / layer.scale, torch.empty(0) if layer.alibi is None else layer.alibi / layer.scale
        scoring = (layer.scale, layer.window, cap, slopes.numpy())
        self.constants = (layer.rope.numpy(), norms.numpy(), layer.eps, head_starts, group, *scoring)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        arguments: tuple[Any, ...] = (qkv.numpy(), *self.cache, *batch.host, *self.constants, THREADS)
        return torch.from_numpy(_attention(*arguments))


@routine
def _list_tasks(starts: Array, tokens: int) -> Array:
    """[tasks, 3]: sequence, first row, end row."""
    tasks = np.empty((starts[-1] // tokens + len(starts), 3), np.intp)
    count = 0
    for sequence in range(len(starts) - 1):
        for row in range(starts[sequence], starts[sequence + 1], tokens):
            tasks[count, 0], tasks[count, 1], tasks[count, 2] = sequence, row, min(row + tokens, starts[sequence + 1])
            count += 1
    return tasks[:count]


@routine
def _attend(
    out: Array,
    qkv: Array,
    cache: Cache,
    table: Array,
    task: tuple[int, int, int, int, int, int],
    scale: float,
    window: int,
    cap: float,
    slopes: Array,
) -> None:
    first_row, tokens, position, kv, first_head, group = task
    keys, key_scales, values = cache
    _, kv_heads, size, _ = keys.shape
    padded = values.shape[3]
    rows = tokens * group
    oldest, end = max(0, position - window + 1), position + tokens
    first_block, last_block = oldest // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
    origin = first_block * BLOCK_SIZE
    stride = (last_block + 1) * BLOCK_SIZE - origin + LANES  # an odd number of cache lines, so that rows do not collide

    scratch = np.empty(rows * (stride + size + padded + 1) + max(padded, BLOCK_SIZE), np.float32)
    scratch[rows * stride :] = 0
    scores, queries = at(scratch, 0), at(scratch, rows * stride)
    sums = at(queries, rows * size)
    totals = at(sums, rows * padded)
    zeros = at(totals, rows)

    for row in range(rows):
        query = at(qkv, (first_row + row // group) * qkv.shape[1] + (first_head + row % group) * size)
        for i in range(0, size, LANES):
            store(at(queries, row * size), i, size, load(query, i, size, 0.0))

    for block in range(first_block, last_block + 1):
        page, following = table[block] * kv_heads + kv, table[min(block + 1, last_block)] * kv_heads + kv
        source, ahead = at(keys, page * size * BLOCK_SIZE), (following - page) * size * BLOCK_SIZE
        if block == last_block:  # each page fetches the next, and the last keys fetch the first values
            ahead = distance(source, at(values, (table[first_block] * kv_heads + kv) * BLOCK_SIZE * padded))
        for i in range(0, BLOCK_SIZE, LANES):
            prefetch(at(key_scales, following * BLOCK_SIZE + i))
        multiply(
            (at(scores, block * BLOCK_SIZE - origin), stride),
            (zeros, signed(0)),
            (queries, size),
            (source, signed(BLOCK_SIZE)),
            (rows, size, signed(BLOCK_SIZE // PANEL)),
            (signed(PANEL), ahead),
        )
        for i in range(0, BLOCK_SIZE, LANES):
            units = load(at(key_scales, page * BLOCK_SIZE), i, BLOCK_SIZE, 0.0)
            for row in range(rows):
                line = at(scores, row * stride + block * BLOCK_SIZE - origin)
                store(line, i, BLOCK_SIZE, load(line, i, BLOCK_SIZE, 0.0) * units)

    for row in range(rows):
        line = at(scores, row * stride)
        seen = position + row // group + 1 - origin
        for i in range(0, seen if cap else 0, LANES):
            store(line, i, seen, tanh(load(line, i, seen, 0.0) * (1 / cap)) * cap)
        if len(slopes):
            slope = slopes[first_head + row % group]
            for i in range(seen):
                line[i] -= slope * np.float32(seen - 1 - i)
        for i in range(seen - window):
            line[i] = -np.inf
        for i in range(seen, stride - LANES):
            line[i] = -np.inf
        totals[row] = exponentiate(line, line, stride - LANES, peak_of(line, stride - LANES), np.float32(scale))

    for block in range(first_block, last_block + 1):
        page, following = table[block] * kv_heads + kv, table[min(block + 1, last_block)] * kv_heads + kv
        # Slots past the task's last position hold whatever was there before, perhaps NaN. They are never read.
        first, stop = max(oldest, block * BLOCK_SIZE), min(end, (block + 1) * BLOCK_SIZE)
        multiply(
            (sums, padded),
            (sums, padded),
            (at(scores, first - origin), stride),
            (at(values, (page * BLOCK_SIZE + first % BLOCK_SIZE) * padded), padded),
            (rows, stop - first, padded // PANEL),
            (signed(PANEL), (following - page) * BLOCK_SIZE * padded),
        )

    for row in range(rows):
        result = at(out, (first_row + row // group) * out.shape[1] + (first_head + row % group) * size)
        for i in range(0, size, LANES):
            store(result, i, size, load(at(sums, row * padded), i, size, 0.0) / totals[row])
    scratch[0] = 0  # Numba frees an array after its last use, and does not count uses of pointers into it


@kernel
def _attention(
    qkv: Array,
    keys: Array,
    key_scales: Array,
    values: Array,
    positions: Array,
    slots: Array,
    starts: Array,
    block_tables: Array,
    rope: Array,
    norms: Array,
    eps: float,
    head_starts: Array,
    group: int,
    scale: float,
    window: int,
    cap: float,
    slopes: Array,
    threads: int,
) -> Array:
    if len(qkv) < 8:
        for row in range(len(qkv)):
            rotate_and_cache(qkv, row, positions[row], slots[row], (keys, key_scales, values), rope, norms, eps)
    else:
        for shared in prange(len(qkv)):
            rotate_and_cache(
                qkv, signed(shared), positions[shared], slots[shared], (keys, key_scales, values), rope, norms, eps
            )

    kv_heads = keys.shape[1]
    out = np.empty((len(qkv), head_starts[-1] * keys.shape[2]), np.float32)
    tasks = _list_tasks(starts, max(1, _TASK_ROWS // group))
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        number = take_next(taken)
        while number < len(tasks) * kv_heads:
            index, kv = len(tasks) - 1 - number // kv_heads, number % kv_heads  # the longest first
            first, end = tasks[index, 1], tasks[index, 2]
            task = (first, end - first, positions[first], kv, head_starts[kv], head_starts[kv + 1] - head_starts[kv])
            table = block_tables[tasks[index, 0]]
            _attend(out, qkv, (keys, key_scales, values), table, task, scale, window, cap, slopes)
            number = take_next(taken)
    return out
