"""Without a GPU, its kernels run in Triton's interpreter, which has to be chosen before anything imports triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
