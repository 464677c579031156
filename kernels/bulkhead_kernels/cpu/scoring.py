"""Log probabilities of float32 logits [rows, width]; see `reference.scoring`. Among equals, the lower id leads."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import Array, allocating, kernel
from bulkhead_kernels.cpu.pointer import at
from bulkhead_kernels.cpu.vector import LANES, any_at_least, exponentiate, load, peak_of


def log_probs(logits: Tensor, vocabulary: int, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    chosen, ids, values = _log_probs(logits.numpy(), vocabulary, tokens.numpy(), top)
    return torch.from_numpy(chosen), torch.from_numpy(ids), torch.from_numpy(values)


@allocating
def _score_row(logits: Array, vocabulary: int, token: int, ids: Array, values: Array) -> np.float32:
    peak = peak_of(at(logits, 0), len(logits))
    masses = np.empty_like(logits)
    log_total = np.log(exponentiate(at(masses, 0), at(logits, 0), len(logits), peak, np.float32(1)))
    masses[0] = 0  # Numba frees an array after its last use, and does not count uses of pointers into it

    top = len(ids)
    ids[:], values[:] = 0, -np.inf
    for group in range(0, vocabulary if top else 0, LANES):
        if any_at_least(load(at(logits, 0), group, vocabulary, -np.inf), values[-1]):
            for candidate in range(group, min(group + LANES, vocabulary)):
                place = top
                while place and logits[candidate] > values[place - 1]:
                    if place < top:
                        ids[place], values[place] = ids[place - 1], values[place - 1]
                    place -= 1
                if place < top:
                    ids[place], values[place] = candidate, logits[candidate]
    for place in range(top):
        values[place] = values[place] - peak - log_total
    return np.float32(logits[token] - peak - log_total)


@kernel
def _log_probs(logits: Array, vocabulary: int, tokens: Array, top: int) -> tuple[Array, Array, Array]:
    rows = len(logits)
    chosen, ids, values = np.empty(rows, np.float32), np.empty((rows, top), np.int64), np.empty((rows, top), np.float32)
    for row in prange(rows):
        chosen[row] = _score_row(logits[row], vocabulary, tokens[row], ids[row], values[row])
    return chosen, ids, values
