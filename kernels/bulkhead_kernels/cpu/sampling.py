"""Picks one token for each row of float32 logits [rows, width]; `reference.sampling` defines how.

The candidates are three parallel arrays (score, mass, id) that each filter shortens. A cut is found by bisection on the
score, and what falls below the lower bound is dropped along the way, so most passes are over a few candidates.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import Array, allocating, kernel, routine
from bulkhead_kernels.cpu.pointer import Pointer, at
from bulkhead_kernels.cpu.vector import (
    LANES,
    any_at_least,
    exponentiate,
    if_at_least,
    lane_max,
    lane_sum,
    load,
    peak_of,
    splat,
    store,
)
from bulkhead_kernels.ops import Draw

Candidates = tuple[Array, Array, Array]
_LOWEST = np.finfo(np.float32).min


def sample(logits: Tensor, vocabulary: int, draw: Draw) -> Tensor:
    settings = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.typical_p, draw.key)
    return torch.from_numpy(_sample(logits.numpy(), vocabulary, *(setting.numpy() for setting in settings)))


@routine
def _keep(candidates: Candidates, count: int, by: Array, floor: np.float32) -> int:
    """Moves the candidates whose `by` reaches the floor to the front, in order, and returns how many they are."""
    scores, masses, ids = at(candidates[0], 0), at(candidates[1], 0), at(candidates[2], 0)
    measure = at(by, 0)
    kept = 0
    for group in range(0, count, LANES):
        if any_at_least(load(measure, group, count, -np.inf), floor):
            for i in range(group, min(group + LANES, count)):
                stays = measure[i] >= floor
                scores[kept], masses[kept], ids[kept] = scores[i], masses[i], ids[i]
                kept += stays
    return kept


@routine
def _weigh(candidates: Candidates, count: int, floor: np.float32) -> tuple[float, float]:
    """The mass and the number of the candidates whose score reaches the floor."""
    mass, number = splat(0.0), splat(0.0)
    for i in range(0, count, LANES):
        score = load(at(candidates[0], 0), i, count, -np.inf)
        mass += if_at_least(score, floor, load(at(candidates[1], 0), i, count, 0.0), 0.0)
        number += if_at_least(score, floor, 1.0, 0.0)
    return lane_sum(mass), lane_sum(number)


@routine
def _cut(candidates: Candidates, count: int, target_mass: float, target_number: float) -> int:
    """Keeps the fewest best-scoring candidates that reach either target; all with a finite score if none do."""
    scores = candidates[0]
    depth = splat(-np.inf)
    for i in range(0, count, LANES):
        score = load(at(scores, 0), i, count, -np.inf)
        negated = if_at_least(score, _LOWEST, 0.0 - score, -np.inf)
        depth = if_at_least(negated, depth, negated, depth)
    low, high = np.float32(-lane_max(depth)), np.float32(peak_of(at(scores, 0), count))
    trial = high
    while True:
        mass, number = _weigh(candidates, count, trial)
        if mass >= target_mass or number >= target_number:
            low = trial
            if number * 16 < count:
                count = _keep(candidates, count, scores, low)
        else:
            high = trial
        trial = np.float32((np.float64(low) + np.float64(high)) / 2)
        if not low < trial < high:
            return _keep(candidates, count, scores, low)


@routine
def _score_typicality(candidates: Candidates, count: int, peak: float, scale: float, total: float) -> None:
    """Replaces each score by minus the distance between the token's surprise and the entropy."""
    scores, masses = at(candidates[0], 0), at(candidates[1], 0)
    weighted = splat(0.0)
    for i in range(0, count, LANES):
        mass = load(masses, i, count, 0.0)
        weighted += if_at_least(0.0, mass, 0.0, mass * ((load(scores, i, count, 0.0) - peak) * scale))
    expected = lane_sum(weighted) / total
    for i in range(0, count, LANES):
        gap = (load(scores, i, count, 0.0) - peak) * scale - expected
        store(scores, i, count, if_at_least(gap, 0.0, 0.0 - gap, gap))


@routine
def _mix(word: np.uint32) -> np.uint32:
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(word ^ (word >> np.uint32(16)))


@routine
def _race(candidates: Candidates, count: int, key: int) -> int:
    uniform, masses, ids = at(candidates[0], 0), at(candidates[1], 0), at(candidates[2], 0)
    for i in range(count):
        word = _mix(np.uint32(_mix(np.uint32(ids[i] + np.uint32(key))) ^ np.uint32(key >> 32)))
        uniform[i] = (np.float32(word) + np.float32(0.5)) * np.float32(2.0**-32)
    winner, best = -1, np.float32(0)
    for group in range(0, count, LANES):
        # The noise is never below its uniform number, so few candidates are worth a logarithm.
        if any_at_least(load(masses, group, count, -1.0), load(uniform, group, count, 1.0) * best):
            for i in range(group, min(group + LANES, count)):
                if masses[i] > uniform[i] * best:
                    quotient = masses[i] / -np.log1p(-uniform[i])
                    if quotient > best or winner < 0:
                        winner, best = ids[i], quotient
    return winner


@routine
def _first_at(logits: Pointer, count: int, peak: float) -> int:
    token = 0
    while not any_at_least(load(logits, token, count, -np.inf), peak):
        token += LANES
    while logits[token] != peak:
        token += 1
    return token


@allocating
def _sample_row(
    logits: Pointer, count: int, temperature: float, top_k: int, top_p: float, min_p: float, typical_p: float, key: int
) -> int:
    peak = peak_of(logits, count)
    if not np.isfinite(peak):
        return -1
    if temperature == 0:
        return _first_at(logits, count, peak)

    scores, masses, ids = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.int32)
    candidates = (scores, masses, ids)
    for token in range(count):
        scores[token], ids[token] = logits[token], token
    scale: Any = min(np.float32(1) / temperature, np.float32(1e30))
    if 0 < top_k < count:
        masses[:] = 0
        count = _cut(candidates, count, np.inf, float(top_k))
    total = exponentiate(at(masses, 0), at(scores, 0), count, peak, scale)
    if top_p < 1:  # first without those that together could not be half of what is to go
        count = _keep(candidates, count, masses, np.float32((1 - top_p) * total / (2 * count)))
        count = _cut(candidates, count, float(top_p * total), np.inf)
    if min_p > 0:
        count = _keep(candidates, count, masses, np.float32(min_p))
    if typical_p < 1:
        total, _ = _weigh(candidates, count, _LOWEST)
        _score_typicality(candidates, count, peak, scale, total)
        count = _cut(candidates, count, max(float(typical_p * total), 1e-37), np.inf)
    return _race(candidates, count, key)


@kernel
def _sample(
    logits: Array,
    count: int,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    typical_p: Array,
    key: Array,
) -> Array:
    tokens = np.empty(len(logits), np.int64)
    for i in prange(len(logits)):
        row = at(logits[i], 0)
        tokens[i] = _sample_row(row, count, temperature[i], top_k[i], top_p[i], min_p[i], typical_p[i], key[i])
    return tokens
