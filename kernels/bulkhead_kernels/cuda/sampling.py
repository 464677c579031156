"""Picks one token for each row of float32 logits [rows, width]; `reference.sampling` defines how.

A program passes over its row several times, and stores nothing but the token. A filter's cut is found by bisection,
each bound moving to the nearest score that occurs. top_p seldom needs that: if the winner of the race without the
filter lies within the nucleus, it has won the race with the filter too.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bulkhead_kernels.cuda.card import kernel, routine
from bulkhead_kernels.cuda.scan import best_after, load_logits, row_tile
from bulkhead_kernels.ops import Draw

_INF = tl.constexpr(float("inf"))


def sample(logits: Tensor, vocabulary: int, draw: Draw) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    tile, warps = row_tile(vocabulary)
    settings = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.typical_p, draw.key)
    # A cut is an exact score, so every pass has to round it alike: no multiplication may be fused with an addition.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    _sample[(len(logits),)](tokens, logits, *settings, logits.stride(0), vocabulary, tile, **options)
    return tokens


@routine
def _candidates(row: tensor, ids: tensor, kept: tensor) -> tuple[tensor, tensor, tensor]:
    """Logits, their scaled distance from the peak, and masses, which are 0 for what the filters so far have dropped."""
    vocabulary, peak, scale, floor, min_p = kept
    logits = load_logits(row, ids, vocabulary)
    scaled = (logits - peak) * scale
    masses = tl.exp(scaled)
    return logits, scaled, tl.where((logits >= floor) & (masses >= min_p), masses, 0.0)


@routine
def _weigh(
    row: tensor, kept: tensor, expected: tensor, pivot: tensor, BY: constexpr, TILE: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The weight of the scores that reach the pivot, the least of them, and the best of the others."""
    weight = tl.zeros([TILE], tl.float32)
    least, best = weight + _INF, weight - _INF
    for first in range(0, kept[0], TILE):
        scores, scaled, weights = _candidates(row, first + tl.arange(0, TILE), kept)
        if BY == "count":
            weights = (scores > -_INF).to(tl.float32)
        if BY == "typicality":
            scores = -tl.abs(scaled - expected)
        reaches = (weights > 0) & (scores >= pivot)
        weight += tl.where(reaches, weights, 0.0)
        least = tl.minimum(least, tl.where(reaches, scores, _INF))
        best = tl.maximum(best, tl.where((weights > 0) & ~reaches, scores, -_INF))
    return tl.sum(weight), tl.min(least), tl.max(best)


@routine
def _cut(
    row: tensor, kept: tensor, expected: tensor, target: tensor, high: tensor, BY: constexpr, TILE: constexpr
) -> tensor:
    """The least score among the fewest best candidates whose weights reach the target. None scores above `high`."""
    low = tl.full([], -_INF, tl.float32)
    pivot = low
    while low < high:
        weight, least, best = _weigh(row, kept, expected, pivot, BY, TILE)
        enough = ((weight >= target) & (weight > 0)) | (pivot == -_INF)
        low, high = tl.where(enough, least, low), tl.where(enough, high, best)
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle <= high), middle, high)
    return low


@routine
def _moments(row: tensor, kept: tensor, rival: tensor, TILE: constexpr) -> tuple[tensor, tensor, tensor]:
    """The candidates' mass, their mean scaled logit, and the mass of those whose logit is above the rival's."""
    total = tl.zeros([TILE], tl.float32)
    weighted, above = total, total
    for first in range(0, kept[0], TILE):
        logits, scaled, masses = _candidates(row, first + tl.arange(0, TILE), kept)
        total += masses
        weighted += masses * tl.where(masses > 0, scaled, 0.0)
        above += tl.where(logits > rival, masses, 0.0)
    mass = tl.sum(total)
    return mass, tl.sum(weighted) / mass, tl.sum(above)


@routine
def _mix(word: tensor) -> tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@routine
def _race(row: tensor, kept: tensor, expected: tensor, radius: tensor, key: tensor, TILE: constexpr) -> tensor:
    """The winner among the candidates whose scaled logit is within the radius of the expected one."""
    best, winners = tl.full([TILE], -1.0, tl.float32), tl.zeros([TILE], tl.int32)
    for first in range(0, kept[0], TILE):
        ids = first + tl.arange(0, TILE)
        _logits, scaled, masses = _candidates(row, ids, kept)
        word = _mix(_mix(ids.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
        u = (word.to(tl.float32) + 0.5) * 2.3283064365386963e-10
        noise = tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u))
        quotients = tl.where((masses > 0) & (tl.abs(scaled - expected) <= radius), masses / noise, -1.0)
        winners = tl.where(quotients > best, ids, winners)
        best = tl.maximum(best, quotients)
    return tl.min(tl.where(best == tl.max(best), winners, kept[0] - 1))


@kernel("temperatures", "top_ks", "top_ps", "min_ps", "typical_ps", "keys")
def _sample(
    tokens: tensor, logits: tensor, temperatures: tensor, top_ks: tensor, top_ps: tensor, min_ps: tensor,
    typical_ps: tensor, keys: tensor, stride: tensor, vocabulary: tensor, TILE: constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0)
    row = logits + number.to(tl.int64) * stride
    zero = tl.zeros([], tl.float32)
    peak, token = best_after(row, vocabulary, zero + _INF, -1, TILE)
    temperature = tl.load(temperatures + number)
    if tl.abs(peak) == _INF:
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        top_k, key = tl.load(top_ks + number), tl.load(keys + number)
        top_p, min_p, typical_p = tl.load(top_ps + number), tl.load(min_ps + number), tl.load(typical_ps + number)
        scale, floor = 1 / tl.maximum(temperature, 1e-30), zero - _INF
        if (top_k > 0) & (top_k < vocabulary):
            floor = _cut(row, (vocabulary, peak, scale, floor, zero), zero, top_k.to(tl.float32), peak, "count", TILE)
        if typical_p == 1:
            token = _race(row, (vocabulary, peak, scale, floor, min_p), zero, zero + _INF, key, TILE)
        undecided = typical_p < 1
        if top_p < 1:
            kept = (vocabulary, peak, scale, floor, zero)
            total, _mean, above = _moments(row, kept, tl.load(row + token), TILE)
            undecided = undecided | ((above >= top_p * total) & (above > 0))
            if undecided:
                floor = _cut(row, kept, zero, top_p * total, peak, "mass", TILE)
        if undecided:
            left = (vocabulary, peak, scale, floor, min_p)
            expected, radius = zero, zero + _INF
            if typical_p < 1:
                mass, expected, _above = _moments(row, left, peak, TILE)
                radius = -_cut(row, left, expected, typical_p * mass, zero, "typicality", TILE)
            token = _race(row, left, expected, radius, key, TILE)
    tl.store(tokens + number, token)
