"""The options that change a whole row of logits: a grammar's mask and the watermark.

Both are a bit for each token. The bits go to the device packed, where a table turns each byte into eight biases.

The watermark is that of Kirchenbauer et al. (arXiv 2301.10226) with text-generation-inference's constants: the token
before seeds torch's CPU generator, whose permutation of the embedding's rows starts with the green list.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_python.engine.sequence import Sequence
from llm_python.worker.batch import upload

Bits = NDArray[np.uint8]
_GREEN_SHARE, _GREEN_BIAS, _HASH_KEY = 0.5, 2.0, 15485863


@lru_cache(maxsize=4096)
def _green_list(previous: int, rows: int) -> Bits:
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(_HASH_KEY * previous))
    green = np.zeros(rows, bool)
    green[order[: int(rows * _GREEN_SHARE)].numpy()] = True
    return np.packbits(green, bitorder="little")


class Steering:
    def __init__(
        self, vocabulary: int, embedding_rows: int, device: torch.device, allowed: Callable[[Sequence], Bits | None]
    ) -> None:
        self._vocabulary, self._embedding_rows, self._allowed = vocabulary, embedding_rows, allowed
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._green_biases = upload(bits * _GREEN_BIAS, np.float32, device)
        self._mask_biases = upload(np.where(bits, 0, -np.inf), np.float32, device)

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """The steered logits. Those given are left as they are if log probabilities are wanted of them."""
        green, masks = {}, {}
        for row, sequence in enumerate(sequences):
            if sequence.job.sampling.watermark:
                green[row] = _green_list(sequence.tokens[-1], self._embedding_rows)
            if sequence.job.grammar and (allowed := self._allowed(sequence)) is not None:
                masks[row] = allowed
        if any(sequences[row].job.sampling.log_probs for row in (*green, *masks)):
            logits = logits.clone()
        for table, rows in ((self._green_biases, green), (self._mask_biases, masks)):
            if rows:
                packed = upload(np.stack(list(rows.values())), np.uint8, logits.device)
                biases = torch.embedding(table, packed.int()).flatten(1)[:, : self._vocabulary]
                logits[:, : self._vocabulary].index_add_(0, upload(list(rows), np.int64, logits.device), biases)
        return logits
