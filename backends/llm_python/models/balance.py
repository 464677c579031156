"""Rounds a matrix to int8 for activations that will be rounded to bytes too. It needs no sample of those.

Each column is scaled, and its input by the inverse, so that the two share whatever makes them stand out (Xiao et al.,
arXiv 2211.10438). A head's rows have much in common, and in some models most of its input lies along that mean row. So
that direction is multiplied apart. Other matrices may have rows far smaller than their mean, which that would blur.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead_kernels.quantized import Apart, Coarse, Quantized
from llm_python.models.coded import round_to_nearest, stack

_SAMPLED_ROWS = 512


def _lifted(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    """So that a size near 0 cannot give an extreme scale."""
    lifted: NDArray[np.float32] = sizes + sizes.mean() / 64 + np.float32(1e-12)
    return lifted


def balanced(weight: Tensor, input_sizes: Tensor, dtype: torch.dtype, is_head: bool = False) -> Quantized:
    """`input_sizes` is a guess at how large each input is."""
    # Sums are numpy's, since torch's may depend on the number of threads.
    sample = weight[:: len(weight) // _SAMPLED_ROWS | 1].float().numpy()
    common = sample.mean(0) if is_head else np.zeros_like(sample[0])
    column_sizes = np.sqrt(np.square(sample - common).mean(0))
    gains, means = map(torch.from_numpy, (np.sqrt(_lifted(column_sizes) / _lifted(input_sizes.numpy())), common))
    coded = stack([round_to_nearest((rows - means).div_(gains), "int8") for rows in weight.split(1024)])
    apart = _apart(weight, common) if common.any() else None
    return Quantized("int8", coded.codes, coded.scales, None, None, dtype, Coarse(gains, apart))


def _apart(weight: Tensor, mean_row: NDArray[np.float32]) -> Apart:
    direction = (mean_row / np.sqrt(np.square(mean_row, dtype=np.float64).sum())).astype(np.float32)
    response = np.concatenate([(rows.float().numpy() * direction).sum(1) for rows in weight.split(1024)])
    return Apart(torch.from_numpy(direction), torch.from_numpy(response))
