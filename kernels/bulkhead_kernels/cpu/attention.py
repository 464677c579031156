"""Paged causal attention, for prefill and decode alike.

A task (see `tasks`) has a line for each of its rows and each query head of one KV head. It goes through the positions
a chunk at a time, and keeps each line's peak score and its sums so far. Chunks start at fixed positions, and those that
a line must not see get a weight of exactly 0, so its result does not depend on which others share its task.

Over an int16 cache, a query is rounded to int16 too, and so are a line's weights within each chunk.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.cache import QUERY_LENGTH, Cache, Span, gather_units, list_runs, make_cache
from bulkhead_kernels.cpu.host import PANEL, Array, allocating, kernel, routine, signed, thread_count
from bulkhead_kernels.cpu.pointer import Pointer, at, take_next
from bulkhead_kernels.cpu.rope import rotate_and_cache
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.tasks import list_tasks
from bulkhead_kernels.cpu.tile import NEAR, geometry, multiply
from bulkhead_kernels.cpu.turns import RUN
from bulkhead_kernels.cpu.vector import (
    LANES,
    any_at_least,
    lane_max,
    lane_sum,
    load,
    maximum,
    quick_exp2,
    round_to,
    splat,
    store,
    tanh,
    unit_of,
)
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch

_TASK_LINES = 36
_CHUNK = 4 * BLOCK_SIZE
_STRIDE = _CHUNK + 2 * LANES  # so that lines do not collide in the cache
_BITS = math.log2(math.e)  # scores are powers of two
_LOWEST = np.finfo(np.float32).min

Scoring = tuple[float, int, float, Array]
"""The scale, the window, the soft cap and ALiBi's slopes."""


class _Desk(NamedTuple):
    """One thread's memory. Up to `heads`, each has a row for each line."""

    queries: Pointer
    query_units: Pointer
    scores: Pointer
    weights: Pointer
    weight_units: Pointer
    peaks: Pointer
    totals: Pointer
    sums: Pointer
    positions: Pointer
    heads: Pointer
    key_units: Pointer
    value_units: Pointer
    zeros: Pointer
    ones: Pointer
    places: Pointer
    size: int  # of a head
    padded: int  # and of a row of queries or sums


class Attention:
    def __init__(self, layer: AttentionLayer) -> None:
        self.cache = make_cache(layer)
        self.cache_bytes = sum(array.nbytes for array in self.cache)
        self.width = layer.heads * layer.head_size
        norms = torch.empty(0, layer.head_size) if layer.head_norms is None else layer.head_norms.float()
        head_starts = np.array(layer.head_starts)
        group = int(np.diff(head_starts).max())
        slopes = torch.empty(0) if layer.alibi is None else layer.alibi * _BITS
        scoring = (layer.scale * _BITS, layer.window, layer.soft_cap * _BITS, slopes.numpy())
        self.constants = (layer.rope.numpy(), norms.numpy(), layer.eps, head_starts, group, *scoring)

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        out = output(len(qkv), self.width)
        launch(_attention, out.numpy(), qkv.numpy(), *self.cache, *batch.host, *self.constants)
        return out


@routine
def _finish_scores(desk: _Desk, line: int, first: int, length: int, scoring: Scoring) -> None:
    """The line's scores start at position `first`."""
    _, window, cap, slopes = scoring
    scores, seen = at(desk.scores, line * _STRIDE), desk.positions[line] + 1 - first
    for i in range(0, length if cap else 0, LANES):
        store(scores, i, length, tanh(load(scores, i, length, 0.0) * (1 / cap)) * cap)
    if len(slopes):
        slope = slopes[desk.heads[line]]
        for i in range(length):
            scores[i] -= slope * np.float32(seen - 1 - i)
    for i in range(min(seen - window, length)):
        scores[i] = -np.inf
    for i in range(max(seen, 0), length):
        scores[i] = -np.inf


@routine
def _raise_peaks(desk: _Desk, lines: tuple[int, int], length: int) -> None:
    """Moves each line's sums to the scale of its highest score so far."""
    for line in range(*lines):
        highest = splat(-np.inf)
        for i in range(0, length, LANES):
            highest = maximum(load(at(desk.scores, line * _STRIDE + i), 0, LANES, 0.0), highest)
        if any_at_least(highest, desk.peaks[line]):
            peak = lane_max(highest)
            factor, desk.peaks[line] = quick_exp2(splat(desk.peaks[line] - peak)), peak
            totals, sums = at(desk.totals, line * LANES), at(desk.sums, line * desk.padded)
            store(totals, 0, LANES, load(totals, 0, LANES, 0.0) * factor)
            for i in range(0, desk.padded, LANES):
                store(at(sums, i), 0, LANES, load(at(sums, i), 0, LANES, 0.0) * factor)


@routine
def _weigh(desk: _Desk, lines: tuple[int, int], length: int) -> None:
    """A weight carries its value's unit. Rounded, a line's add up to what int16 holds, so its products fit int32."""
    for line in range(*lines):
        scores, peak = at(desk.scores, line * _STRIDE), desk.peaks[line]
        total, weight = load(at(desk.totals, line * LANES), 0, LANES, 0.0), splat(0.0)
        for i in range(0, length, LANES):
            mass = quick_exp2(load(at(scores, i), 0, LANES, 0.0) - peak)
            scaled = mass * load(at(desk.value_units, i), 0, LANES, 0.0)
            store(at(scores, i), 0, LANES, scaled)
            total, weight = total + mass, weight + scaled
        store(at(desk.totals, line * LANES), 0, LANES, total)
        desk.weight_units[line] = lane_sum(weight) * np.float32(1 / 32766) + np.float32(1e-35)
    for line in range(*lines):
        round_to(at(desk.weights, line * _STRIDE), at(desk.scores, line * _STRIDE), length, desk.weight_units[line])


@routine
def _take_in(desk: _Desk, lines: tuple[int, int], cache: Cache, span: Span, scoring: Scoring) -> None:
    """Adds the span's values to the lines' sums. Prefetches run on into the next chunk, or the next head's first."""
    table, kv, oldest, end = span
    line, count, none = lines[0], lines[1] - lines[0], signed(0)
    pages, scores = at(cache[0], 0), (at(desk.scores, line * _STRIDE), signed(_STRIDE))
    sums = (at(desk.sums, line * desk.padded), desk.padded)
    farthest = desk.padded // PANEL * (_CHUNK // BLOCK_SIZE) if count > geometry(desk.queries)[0] else NEAR
    first = oldest
    while first < end:
        stop = min(end, (first // _CHUNK + 1) * _CHUNK)
        keys, listed = list_runs(desk.places, cache, (table, kv, first, stop))
        head, following = (kv, stop) if stop < end else (min(kv + 1, cache[0].shape[1] - 1), oldest)
        _, later = list_runs(at(desk.places, listed), cache, (table, head, following, min(end, following + _CHUNK)))
        ahead, length = min(later, farthest), -((first - stop) // LANES) * LANES
        gather_units(desk.key_units, desk.value_units, cache[1], (table, kv, first, stop))
        multiply(
            scores,
            (desk.zeros, none),
            (at(desk.queries, line * desk.padded), desk.padded),
            (at(desk.query_units, line), signed(1)),
            (pages, desk.places, ahead),
            (desk.key_units, signed(PANEL)),
            (count, (stop - first + PANEL - 1) // PANEL),
            (desk.size, desk.size),
        )
        if scoring[2] or len(scoring[3]) or first + length > desk.positions[line] + 1 or end - first > scoring[1]:
            for each in range(*lines):
                _finish_scores(desk, each, first, length, scoring)
        _raise_peaks(desk, lines, length)
        _weigh(desk, lines, length)
        multiply(
            sums,
            sums,
            (at(desk.weights, line * _STRIDE), signed(_STRIDE)),
            (at(desk.weight_units, line), signed(1)),
            (pages, at(desk.places, keys), ahead),
            (desk.ones, none),
            (count, desk.padded // PANEL),
            (stop - first, stop - first),
        )
        first = stop


@routine
def _attend(
    desk: _Desk,
    out: Array,
    qkv: Array,
    cache: Cache,
    layout: tuple[Array, Array, Array],
    task: tuple[int, int, int, int, int, int],
    scoring: Scoring,
) -> None:
    pieces, positions, tables = layout
    first_piece, end_piece, common, kv, first_head, group = task
    first_row, size, padded = pieces[first_piece, 1], desk.size, desk.padded
    lines = (pieces[end_piece - 1, 2] - first_row) * group
    for line in range(lines):
        row, head = first_row + line // group, first_head + line % group
        query = at(qkv, row * qkv.shape[1] + head * size)
        unit = unit_of(query, size, QUERY_LENGTH)
        desk.positions[line], desk.heads[line] = positions[row], head
        desk.query_units[line], desk.peaks[line] = unit * np.float32(scoring[0]), _LOWEST
        store(at(desk.totals, line * LANES), 0, LANES, splat(0.0))
        round_to(at(desk.queries, line * padded), query, size, unit)
        for i in range(0, padded, LANES):
            store(at(desk.sums, line * padded + i), 0, LANES, splat(0.0))

    shared = common * BLOCK_SIZE // _CHUNK * _CHUNK
    oldest = max(shared, positions[first_row] - scoring[1] + 1) // BLOCK_SIZE * BLOCK_SIZE
    table = at(tables, pieces[first_piece, 0] * tables.shape[1])
    _take_in(desk, (signed(0), lines), cache, (table, kv, signed(0), shared), scoring)
    for piece in range(first_piece, end_piece):
        own = ((pieces[piece, 1] - first_row) * group, (pieces[piece, 2] - first_row) * group)
        table = at(tables, pieces[piece, 0] * tables.shape[1])
        _take_in(desk, own, cache, (table, kv, oldest, positions[pieces[piece, 2] - 1] + 1), scoring)

    for line in range(lines):
        result = at(out, (first_row + line // group) * out.shape[1] + desk.heads[line] * size)
        inverse = np.float32(1) / lane_sum(load(at(desk.totals, line * LANES), 0, LANES, 0.0))
        for i in range(0, size, LANES):
            store(result, i, size, load(at(desk.sums, line * padded + i), 0, LANES, 0.0) * inverse)


@allocating
def _make_desk(lines: int, size: int, pages: Array) -> tuple[_Desk, tuple[Array, Array, Array]]:
    """And the arrays that it points into."""
    padded = pages.shape[3] // BLOCK_SIZE
    rounded = np.empty(lines * (padded + _STRIDE), pages.dtype)
    floats = np.empty(lines * (_STRIDE + padded + LANES + 3) + 3 * _CHUNK + PANEL + LANES, np.float32)
    numbers = np.empty(2 * lines + 4 * padded * _CHUNK // (RUN * PANEL), np.intp)
    zeros = at(floats, -(signed(floats.ctypes.data) // 4) % LANES)
    key_units = at(zeros, _CHUNK)
    ones = at(key_units, 2 * _CHUNK)
    scores = at(ones, PANEL)
    sums = at(scores, lines * _STRIDE)
    totals = at(sums, lines * padded)
    peaks = at(totals, lines * LANES)
    for i in range(3 * _CHUNK + PANEL):
        zeros[i] = i >= 3 * _CHUNK
    desk = _Desk(
        at(rounded, 0),
        at(peaks, lines),
        scores,
        at(rounded, lines * padded),
        at(peaks, 2 * lines),
        peaks,
        totals,
        sums,
        at(numbers, 0),
        at(numbers, lines),
        key_units,
        at(key_units, _CHUNK),
        zeros,
        ones,
        at(numbers, 2 * lines),
        size,
        padded,
    )
    return desk, (rounded, floats, numbers)


@allocating
def _work(
    out: Array,
    qkv: Array,
    cache: Cache,
    layout: tuple[Array, Array, Array],
    tasks: Array,
    head_starts: Array,
    taken: Array,
    shape: tuple[int, int, int],
    scoring: Scoring,
) -> None:
    lines, size, together = shape
    kv_heads = len(head_starts) - 1
    desk, arrays = _make_desk(lines, size, cache[0])
    ticket = take_next(taken) * together
    while ticket < len(tasks) * kv_heads:
        for number in range(ticket, ticket + together):
            index, kv = len(tasks) - 1 - number // kv_heads, number % kv_heads  # the longest first
            head, heads = head_starts[kv], head_starts[kv + 1] - head_starts[kv]
            _attend(
                desk,
                out,
                qkv,
                cache,
                layout,
                (tasks[index, 0], tasks[index, 1], tasks[index, 2], kv, head, heads),
                scoring,
            )
        ticket = take_next(taken) * together
    arrays[0][0] = arrays[1][0] = arrays[2][0] = 0  # Numba frees an array after its last use, and counts no pointers


@kernel
def _attention(
    out: Array,
    qkv: Array,
    pages: Array,
    units: Array,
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
) -> None:
    threads = thread_count()
    if len(qkv) < 8:
        for row in range(len(qkv)):
            rotate_and_cache(qkv, row, positions[row], slots[row], (pages, units), rope, norms, eps)
    else:
        for shared in prange(len(qkv)):
            rotate_and_cache(qkv, signed(shared), positions[shared], slots[shared], (pages, units), rope, norms, eps)

    kv_heads = pages.shape[1]
    most_rows = max(1, min(_TASK_LINES // group, -(-len(qkv) * kv_heads // (2 * threads))))
    pieces, tasks = list_tasks(starts, positions, block_tables, window, most_rows)
    together = kv_heads if len(tasks) >= 8 * threads else 1
    taken = np.zeros(1, np.intp)
    for _ in prange(threads):
        layout, shape = (pieces, positions, block_tables), (most_rows * group, norms.shape[1], together)
        _work(out, qkv, (pages, units), layout, tasks, head_starts, taken, shape, (scale, window, cap, slopes))
