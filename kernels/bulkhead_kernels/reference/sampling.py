"""Picks one token for each row of float32 logits [rows, width], with masks and thresholds and no sort.

The filters apply in transformers' order: temperature, top_k, top_p, min_p, typical_p. Tokens tied at a cut all stay.
The kept tokens then race: each one's probability is divided by exponential noise, and the largest quotient wins, which
draws exactly from their distribution. The noise is a hash of the row's key and the token's id, so nothing has state.
"""

import torch
from torch import Tensor

from bulkhead_kernels.ops import Draw

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, vocabulary: int, draw: Draw) -> Tensor:
    """[rows] int64 ids below `vocabulary`; -1 for a row that holds NaN, or whose best logit is not finite."""
    logits = logits[:, :vocabulary]
    peak, tokens = logits.max(-1)
    if draw.temperature.any():
        masses = kept_masses(logits, draw)
        race = torch.where(masses > 0, masses / _noise(draw.key, vocabulary), -1)
        tokens = torch.where(draw.temperature > 0, race.argmax(-1), tokens)
    return torch.where(peak.isfinite(), tokens, -1)


def kept_masses(logits: Tensor, draw: Draw) -> Tensor:
    """Probabilities up to a factor, and 0 for the tokens that a filter drops."""
    scaled = (logits - logits.amax(-1, keepdim=True)) * draw.temperature.reciprocal().clamp(max=1e30)[:, None]
    masses = scaled.exp()
    if draw.top_k.any():
        masses *= _best(logits, torch.ones_like(masses), draw.top_k) | (draw.top_k == 0)[:, None]
    if (draw.top_p < 1).any():
        masses *= _best(logits, masses, draw.top_p * masses.sum(-1)) | (draw.top_p == 1)[:, None]
    masses *= masses >= draw.min_p[:, None]
    if (draw.typical_p < 1).any():
        total = masses.sum(-1)
        expected = torch.where(masses > 0, masses * scaled, 0).sum(-1) / total
        typicality = -(scaled - expected[:, None]).abs()
        masses *= _best(typicality, masses, draw.typical_p * total) | (draw.typical_p == 1)[:, None]
    return masses


def _best(scores: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Masks the fewest best-scoring tokens whose weights reach the target, by finding the threshold bit by bit."""
    bits = (scores + 0.0).view(torch.int32).long()
    order = torch.where(bits < 0, ~bits, bits + 2**31)
    threshold = torch.zeros_like(order[:, :1])
    for bit in reversed(range(32)):
        trial = threshold + (1 << bit)
        weight = torch.where(order >= trial, weights, 0).sum(-1)
        threshold = torch.where(((weight >= target) & (weight > 0))[:, None], trial, threshold)
    return order >= threshold


def _noise(key: Tensor, vocabulary: int) -> Tensor:
    ids = torch.arange(vocabulary, device=key.device)
    word = _mix(_mix((ids + (key[:, None] & _WORD)) & _WORD) ^ ((key[:, None] >> 32) & _WORD))
    return -torch.log1p(-(word.float() + 0.5) * 2.0**-32)


def _mix(word: Tensor) -> Tensor:
    """The 32-bit finaliser of MurmurHash3."""
    word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
    word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
    return word ^ (word >> 16)
