"""Rounds a matrix to int8 for activations that will be rounded to bytes too. It needs no sample of those.

What all outputs have in common is taken out, to be multiplied exactly. Then each column is scaled, and its input by the
inverse, so that the two share whatever makes them stand out (Xiao et al., arXiv 2211.10438).
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead_kernels.quantized import Coarse, Quantized
from llm_python.models.coded import round_to_nearest, stack

_SAMPLED_ROWS = 512


def _lifted(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    """So that a size near 0 cannot give an extreme scale."""
    lifted: NDArray[np.float32] = sizes + sizes.mean() / 64 + np.float32(1e-12)
    return lifted


def balanced(weight: Tensor, input_sizes: Tensor, dtype: torch.dtype) -> Quantized:
    """`input_sizes` is a guess at how large each input is."""
    # Sums are numpy's, since torch's may depend on the number of threads.
    sample = weight[:: len(weight) // _SAMPLED_ROWS | 1].float().numpy()
    gains = torch.from_numpy(np.sqrt(_lifted(sample.std(0)) / _lifted(input_sizes.numpy())))
    means = torch.from_numpy(sample.mean(0))
    coded = stack([round_to_nearest((rows - means).div_(gains), "int8") for rows in weight.split(1024)])
    return Quantized("int8", coded.codes, coded.scales, None, None, dtype, Coarse(gains, means))
