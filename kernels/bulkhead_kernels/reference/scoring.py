"""Log probabilities of float32 logits [rows, width]."""

from torch import Tensor


def log_probs(logits: Tensor, vocabulary: int, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Those of tokens [rows]; then the ids and log probabilities, [rows, top], of the best ids below `vocabulary`."""
    scores = logits.log_softmax(-1)
    best = scores[:, :vocabulary].topk(top)
    return scores.gather(1, tokens[:, None])[:, 0], best.indices, best.values
