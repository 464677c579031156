"""Paged causal attention, for prefill and decode alike.

Keys are cached as [blocks, kv_heads, head_size, BLOCK_SIZE] and values as [blocks, kv_heads, BLOCK_SIZE, head_size
rounded up to a panel], so that each page is the right-hand side of `tile.multiply`. A task (see `tasks`) has a line of
scores for each of its rows and each query head of one KV head. Positions that a line must not see get a weight of
exactly 0, so its result does not depend on which others share its task.

For 16-bit weights, values are cached as float16, and keys as int16 with a scale for each. Keys often have a few huge
components: as float16 they put pythia-160m's log probabilities off by 0.03, and this way by 0.002.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import THREADS, Array, kernel, routine, signed, storage
from bulkhead_kernels.cpu.pointer import Pointer, at, distance, take_next
from bulkhead_kernels.cpu.rope import Cache, rotate_and_cache
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.tasks import list_tasks
from bulkhead_kernels.cpu.tile import PANEL, Matrix, multiply, prefetch
from bulkhead_kernels.cpu.vector import LANES, exponentiate, largest, load, store, tanh
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch

_TASK_LINES = 36

Span = tuple[Pointer, int, int, int, int]
"""A block table, a KV head, the first and the end position to be read, and the number of lines that read them."""
Scoring = tuple[float, int, float, Array]
"""The scale, the window, the soft cap and ALiBi's slopes."""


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
        self.width = layer.heads * size
        norms = torch.empty(0, size) if layer.head_norms is None else layer.head_norms.float()
        head_starts = np.array(layer.head_starts)
        group = int(np.diff(head_starts).max())
        # Both are applied to scores that have yet to be scaled.
        cap, slopes = layer.soft_cap / layer.scale, torch.empty(0) if layer.alibi is None else layer.alibi / layer.scale
        scoring = (layer.scale, layer.window, cap, slopes.numpy())
        self.constants = (layer.rope.numpy(), norms.numpy(), layer.eps, head_starts, group, *scoring)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        out = output(len(qkv), self.width)
        launch(_attention, out.numpy(), qkv.numpy(), *self.cache, *batch.host, *self.constants, THREADS)
        return out


@routine
def _score(scores: Matrix, queries: Pointer, zeros: Pointer, cache: Cache, span: Span) -> None:
    """Fills the whole blocks that the span touches. A column of `scores` is a position."""
    table, kv, oldest, end, lines = span
    keys, key_scales, values = cache
    _, kv_heads, size, _ = keys.shape
    first_block, last_block = oldest // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
    for block in range(first_block, last_block + 1):
        page, following = table[block] * kv_heads + kv, table[min(block + 1, last_block)] * kv_heads + kv
        source, ahead = at(keys, page * size * BLOCK_SIZE), (following - page) * size * BLOCK_SIZE
        if block == last_block:  # each page fetches the next, and the last keys fetch the first values
            ahead = distance(source, at(values, (table[first_block] * kv_heads + kv) * BLOCK_SIZE * values.shape[3]))
        for i in range(0, BLOCK_SIZE, LANES):
            prefetch(at(key_scales, following * BLOCK_SIZE + i))
        multiply(
            (at(scores[0], block * BLOCK_SIZE), scores[1]),
            (zeros, signed(0)),
            (queries, size),
            (source, signed(BLOCK_SIZE)),
            (lines, size, signed(BLOCK_SIZE // PANEL)),
            (signed(PANEL), ahead),
        )
        for i in range(0, BLOCK_SIZE, LANES):
            units = load(at(key_scales, page * BLOCK_SIZE), i, BLOCK_SIZE, 0.0)
            for number in range(lines):
                line = at(scores[0], number * scores[1] + block * BLOCK_SIZE)
                store(line, i, BLOCK_SIZE, load(line, i, BLOCK_SIZE, 0.0) * units)


@routine
def _weigh(line: Pointer, seen: int, length: int, head: int, scoring: Scoring) -> float:
    """Turns `length` scores, of which it may see the first `seen`, into weights, and returns their sum."""
    scale, window, cap, slopes = scoring
    for i in range(0, seen if cap else 0, LANES):
        store(line, i, seen, tanh(load(line, i, seen, 0.0) * (1 / cap)) * cap)
    if len(slopes):
        slope = slopes[head]
        for i in range(seen):
            line[i] -= slope * np.float32(seen - 1 - i)
    for i in range(seen - window):
        line[i] = -np.inf
    for i in range(seen, length):
        line[i] = -np.inf
    return exponentiate(line, line, length, largest(line, length), np.float32(scale))


@routine
def _mix(sums: Pointer, weights: Matrix, values: Array, span: Span) -> None:
    """Adds the span's values to the sums."""
    table, kv, oldest, end, lines = span
    _, kv_heads, _, padded = values.shape
    last_block = (end - 1) // BLOCK_SIZE
    for block in range(oldest // BLOCK_SIZE, last_block + 1):
        page, following = table[block] * kv_heads + kv, table[min(block + 1, last_block)] * kv_heads + kv
        # Slots past the span's end hold whatever was there before, perhaps NaN. They are never read.
        first, stop = max(oldest, block * BLOCK_SIZE), min(end, (block + 1) * BLOCK_SIZE)
        multiply(
            (sums, padded),
            (sums, padded),
            (at(weights[0], first), weights[1]),
            (at(values, (page * BLOCK_SIZE + first % BLOCK_SIZE) * padded), padded),
            (lines, stop - first, padded // PANEL),
            (signed(PANEL), (following - page) * BLOCK_SIZE * padded),
        )


@routine
def _attend(
    out: Array,
    qkv: Array,
    cache: Cache,
    layout: tuple[Array, Array, Array],
    task: tuple[int, int, int, int, int, int],
    scoring: Scoring,
) -> None:
    pieces, positions, tables = layout
    first_piece, end_piece, common, kv, first_head, group = task
    size, padded = cache[0].shape[2], cache[2].shape[3]
    first_row = pieces[first_piece, 1]
    lines, newest = (pieces[end_piece - 1, 2] - first_row) * group, 0
    for piece in range(first_piece, end_piece):
        newest = max(newest, positions[pieces[piece, 2] - 1])
    oldest = max(0, positions[first_row] - scoring[1] + 1)
    origin = oldest // BLOCK_SIZE * BLOCK_SIZE
    stride = (newest // BLOCK_SIZE + 1) * BLOCK_SIZE - origin + LANES  # odd in cache lines, so that none collide

    scratch = np.empty(lines * (stride + size + padded + 1) + max(padded, BLOCK_SIZE), np.float32)
    scratch[lines * stride :] = 0
    scores, queries = at(scratch, -origin), at(scratch, lines * stride)
    sums = at(queries, lines * size)
    totals = at(sums, lines * padded)
    zeros = at(totals, lines)

    for line in range(lines):
        query = at(qkv, (first_row + line // group) * qkv.shape[1] + (first_head + line % group) * size)
        for i in range(0, size, LANES):
            store(at(queries, line * size), i, size, load(query, i, size, 0.0))

    shared = (at(tables, pieces[first_piece, 0] * tables.shape[1]), kv, signed(0), common * BLOCK_SIZE, lines)
    _score((scores, stride), queries, zeros, cache, shared)
    for mixing in range(2):  # a sum takes its values in the order of their positions, so the common ones come first
        if mixing:
            _mix(sums, (scores, stride), cache[2], shared)
        for piece in range(first_piece, end_piece):
            first, stop = (pieces[piece, 1] - first_row) * group, (pieces[piece, 2] - first_row) * group
            table, end = at(tables, pieces[piece, 0] * tables.shape[1]), positions[pieces[piece, 2] - 1] + 1
            own, span = (at(scores, first * stride), stride), (table, kv, max(oldest, shared[3]), end, stop - first)
            if mixing:
                _mix(at(sums, first * padded), own, cache[2], span)
                continue
            _score(own, at(queries, first * size), zeros, cache, span)
            for line in range(first, stop):
                seen, length = positions[first_row + line // group] + 1 - origin, -((origin - end) // LANES) * LANES
                totals[line] = _weigh(at(scratch, line * stride), seen, length, first_head + line % group, scoring)

    for line in range(lines):
        result = at(out, (first_row + line // group) * out.shape[1] + (first_head + line % group) * size)
        for i in range(0, size, LANES):
            store(result, i, size, load(at(sums, line * padded), i, size, 0.0) / totals[line])
    scratch[0] = 0  # Numba frees an array after its last use, and does not count uses of pointers into it


@kernel
def _attention(
    out: Array,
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
) -> None:
    if len(qkv) < 8:
        for row in range(len(qkv)):
            rotate_and_cache(qkv, row, positions[row], slots[row], (keys, key_scales, values), rope, norms, eps)
    else:
        for shared in prange(len(qkv)):
            rotate_and_cache(
                qkv, signed(shared), positions[shared], slots[shared], (keys, key_scales, values), rope, norms, eps
            )

    kv_heads = keys.shape[1]
    fair_share = len(qkv) * kv_heads // (2 * threads)
    pieces, tasks = list_tasks(starts, positions, block_tables, window, max(1, min(_TASK_LINES // group, fair_share)))
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        number = take_next(taken)
        while number < len(tasks) * kv_heads:
            index, kv = len(tasks) - 1 - number // kv_heads, number % kv_heads  # the longest first
            head, heads = head_starts[kv], head_starts[kv + 1] - head_starts[kv]
            task = (tasks[index, 0], tasks[index, 1], tasks[index, 2], kv, head, heads)
            layout = (pieces, positions, block_tables)
            _attend(out, qkv, (keys, key_scales, values), layout, task, (scale, window, cap, slopes))
            number = take_next(taken)
