"""Causal attention for prefill and decode together: queries [rows, heads, head_size] over paged keys and values.

A tile holds consecutive (row, head) pairs of one sequence and one KV head, so a key is read once for all the heads that
share it. The grid depends only on the batch's shape; each program finds its sequence in device memory.

A context is cut into splits of a fixed size, which are dealt in turn to some number of lanes. Each lane has a softmax
of its own, and `merge` joins them. The fast way uses as many lanes as it takes programs to fill the card. The exact way
always has the same tile, splits and lanes, so a row's sums depend on nothing but its position; when the card is full,
one program takes several lanes.
"""

from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.activation import tanh
from bulkhead_kernels.cuda.card import current_card, kernel, padded, routine, tiles
from bulkhead_kernels.cuda.merge import MOST_LANES, merge_lanes
from bulkhead_kernels.cuda.rope import rotate_and_cache
from bulkhead_kernels.ops import BLOCK_SIZE, AttentionLayer, Batch

_EXACT_LANES, _EXACT_SPLIT = 8, 256
_LOG2_E = tl.constexpr(1.4426950408889634)


class Attention:
    replayable = True

    def __init__(self, layer: AttentionLayer, exact: bool = False) -> None:
        self.layer, self.exact, self.card = layer, exact, current_card()
        device = layer.rope.device
        shape = (layer.blocks * BLOCK_SIZE, layer.kv_heads, layer.head_size)
        self.keys = torch.empty(shape, dtype=layer.dtype, device=device)
        self.values = torch.empty_like(self.keys)
        self.cache_bytes = 2 * self.keys.nbytes
        self.head_starts = torch.tensor(layer.head_starts, dtype=torch.int32, device=device)
        self.group = max(end - first for first, end in pairwise(layer.head_starts))

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        layer, rows, sequences = self.layer, len(qkv), len(batch.block_tables)
        queries = rotate_and_cache(layer, qkv, batch, self.keys, self.values)
        out = torch.empty_like(queries)
        head_bytes = padded(layer.head_size) * qkv.itemsize
        narrowing = max(1, head_bytes // 256)  # wide heads get smaller tiles, to fit in shared memory
        keys = max(16, 64 // narrowing)
        pairs, spread = self._divide(rows, sequences, max(16, 128 // narrowing))
        lanes, split = (_EXACT_LANES, _EXACT_SPLIT) if self.exact else (spread, keys)
        sums = qkv.new_empty((rows if lanes > 1 else 0, layer.heads, lanes, layer.head_size), dtype=torch.float32)
        log_totals = sums.new_empty(sums.shape[:3])
        _attend[rows * self.group // pairs + sequences, layer.kv_heads, min(spread, lanes)](
            out, sums, log_totals, queries, self.keys, self.values,
            batch.positions, batch.starts, batch.block_tables, self.head_starts, layer.alibi,
            sequences, batch.block_tables.stride(0), layer.heads, self.group, layer.window, lanes,
            float(layer.scale), float(layer.soft_cap) or None,
            layer.head_size, padded(layer.head_size), pairs, keys, split // keys, BLOCK_SIZE,
            num_warps=8 if pairs == 128 else 4, num_stages=3,
        )  # fmt: skip
        if lanes > 1:
            merge_lanes(out, sums, log_totals, batch.positions, layer.window, split)
        return out

    def _divide(self, rows: int, sequences: int, most_pairs: int) -> tuple[int, int]:
        """The pairs in a tile, and the programs that share its keys."""
        pairs, kv_heads, processors = rows * self.group, self.layer.kv_heads, self.card.processors
        mostly_prefill = rows > sequences and pairs > 16 * sequences
        if not self.exact and mostly_prefill and 2 * tiles(pairs, most_pairs) * kv_heads >= processors:
            return most_pairs, 1
        tile = min(64, most_pairs) if self.exact else 16
        programs = max(tiles(pairs, tile), sequences, 1) * kv_heads
        return tile, min(tiles(2 * processors, programs), MOST_LANES)


@routine
def _find_sequence(starts: tensor, sequences: tensor, group: tensor, tile: tensor, PAIRS: constexpr) -> tensor:
    """Sequence s owns the tiles from starts[s] * group // PAIRS + s on, which is always enough for it."""
    begun = tl.zeros([256], tl.int32)
    for first in range(0, sequences, 256):
        sequence = first + tl.arange(0, 256)
        start = tl.load(starts + sequence, sequence < sequences, 0).to(tl.int32)
        begun += ((sequence < sequences) & (start * group // PAIRS + sequence <= tile)).to(tl.int32)
    return tl.sum(begun) - 1


@routine
def _rounds_before(key_tile: tensor, lane: tensor, lanes: tensor, SPLIT: constexpr) -> tensor:
    """How many of the tiles of keys before this one fall to the lane."""
    rest = key_tile % (SPLIT * lanes) - lane * SPLIT
    return key_tile // (SPLIT * lanes) * SPLIT + tl.minimum(tl.maximum(rest, 0), SPLIT)


@kernel("positions", "starts", "tables", "slopes", "sequences", "table_stride", "heads", "group", "window", "lanes")
def _attend(
    out: tensor, sums: tensor, log_totals: tensor, queries: tensor, keys: tensor, values: tensor,
    positions: tensor, starts: tensor, tables: tensor, head_starts: tensor, slopes: tensor,
    sequences: tensor, table_stride: tensor, heads: tensor, group: tensor, window: tensor, lanes: tensor,
    scale: tensor, cap: tensor,
    SIZE: constexpr, PADDED: constexpr, PAIRS: constexpr, KEYS: constexpr, SPLIT: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    tile, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence = _find_sequence(starts, sequences, group, tile, PAIRS)
    start = tl.load(starts + sequence).to(tl.int32)
    count = tl.load(starts + sequence + 1).to(tl.int32) - start
    first_pair = (tile - start * group // PAIRS - sequence) * PAIRS
    if first_pair >= count * group:
        return
    origin = tl.load(positions + start).to(tl.int32)
    oldest = tl.maximum(origin + first_pair // group - window + 1, 0)
    newest = origin + tl.minimum((first_pair + PAIRS - 1) // group, count - 1)
    first_split = oldest // (SPLIT * KEYS)
    dealt = tl.minimum(newest // (SPLIT * KEYS) - first_split + 1, lanes)  # the lanes that have work for this tile
    if tl.program_id(2) >= dealt:
        return

    pair, dim = first_pair + tl.arange(0, PAIRS), tl.arange(0, PADDED)[None, :]
    head = tl.load(head_starts + kv_head) + pair % group
    live = (pair < count * group) & (head < tl.load(head_starts + kv_head + 1))
    place = (start + pair // group).to(tl.int64) * heads + head
    position = origin + pair // group
    held = live[:, None] & (dim < SIZE)
    q = tl.load(queries + place[:, None] * SIZE + dim, held, 0.0)
    if slopes is not None:
        slope = tl.load(slopes + head, live, 0.0)
    table = tables + sequence.to(tl.int64) * table_stride

    # The fast way, whose splits are single tiles, has a program for each lane. Knowing that saves many registers.
    for share in range(tl.cdiv(dealt - tl.program_id(2), tl.num_programs(2)) if SPLIT > 1 else 1):
        lane = (first_split + share * tl.num_programs(2) + tl.program_id(2)) % lanes
        first_round = _rounds_before(oldest // KEYS, lane, lanes, SPLIT)
        rounds = _rounds_before(newest // KEYS + 1, lane, lanes, SPLIT) - first_round
        peak = tl.full([PAIRS], -1e30, tl.float32)  # finite, so that a tile of hidden keys changes nothing
        total = tl.zeros([PAIRS], tl.float32)
        mixed = tl.zeros([PAIRS, PADDED], tl.float32)
        for done in range(rounds):  # from any other start than 0, Triton 3.7 loads element by element
            turn = first_round + done
            key = ((turn // SPLIT * lanes + lane) * SPLIT + turn % SPLIT) * KEYS + tl.arange(0, KEYS)
            written = (key >= oldest) & (key <= newest)  # other slots may hold NaN, or be in no block
            block = tl.load(table + key // BLOCK, written, 0)
            slots = ((block * BLOCK + key % BLOCK) * kv_heads + kv_head)[:, None] * SIZE
            readable = written[:, None] & (dim < SIZE)
            scores = tl.dot(q, tl.trans(tl.load(keys + slots + dim, readable, 0.0)), input_precision="ieee")
            age = position[:, None] - key[None, :]
            if cap is not None:
                scores = tanh(scores * (scale / cap)) * (cap * _LOG2_E)
            else:
                scores *= scale * _LOG2_E
            if slopes is not None:
                scores -= (slope * _LOG2_E)[:, None] * age
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            v = tl.load(values + slots + dim, readable, 0.0)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            peak = new_peak

        mixed = mixed / total[:, None]
        if lanes == 1:
            tl.store(out + place[:, None] * SIZE + dim, mixed, held)
        else:
            tl.store(sums + (place * lanes + lane)[:, None] * SIZE + dim, mixed, held)
            tl.store(log_totals + place * lanes + lane, peak + tl.log2(total), live)
