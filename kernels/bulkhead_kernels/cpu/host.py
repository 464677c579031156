"""What this CPU offers, and how kernels are compiled and stored for it."""

import hashlib
import math
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import binding
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
_ARM = platform.machine() == "aarch64"
_AVX512 = "+avx512f" in _FEATURES.split(",")

NATIVE_LANES = 16 if _AVX512 else 8 if "+avx" in _FEATURES.split(",") else 4
PANEL = 2 * NATIVE_LANES
"""Outputs of a product that are summed side by side."""
REGISTERS = 32 if _AVX512 or _ARM else 16
HAS_FLOAT16 = _ARM or "+f16c" in _FEATURES.split(",")
_NEEDED, *_INSTRUCTIONS = {
    16: ("avx512bw", "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
    8: ("avx2", "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    4: ("ssse3", "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
}[NATIVE_LANES]
PAIR_PRODUCT, BYTE_PRODUCT = (f"llvm.x86.{n}" if f"+{_NEEDED}" in _FEATURES.split(",") else None for n in _INSTRUCTIONS)
"""The instructions that multiply int16 lanes, or bytes, and add neighbours, if there are any."""
FLOAT16 = np.dtype([("float16", np.uint16)])  # Numba looks up a record's type in C, but a string's in Python
_STAND_INS = {torch.bfloat16: np.dtype(np.uint16), torch.float16: FLOAT16}
FEW = 16384
"""Waking the other threads costs as much as a pass over this many elements."""

# Numba notices a change only in a kernel's own file, not in what the kernel calls, so all of them name the cache.
_SOURCES = sorted(path for folder in Path(__file__).parents[:2] for path in folder.glob("*.py"))
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:16]
_CACHE = os.environ.get("NUMBA_CACHE_DIR") or Path.home() / ".cache" / "bulkhead" / "kernels"
numba.config.CACHE_DIR = str(Path(_CACHE, _VERSION))


signed = cast(Callable[[int], int], np.intp)
"""A prange counter is unsigned and a constant is a literal. Either would have its callee compiled once more."""
thread_count = cast(Callable[[], int], numba.types.ExternalFunction("get_num_threads", numba.intp()))
"""For kernels, which could not be cached if they called `numba.get_num_threads`."""


def kernel(function: Function) -> Function:
    """An entry point: it may use `prange`, releases the GIL, and is cached on disk."""
    only_prange = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"), False)
    options = {"parallel": only_prange, "nogil": True, "cache": True, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))


def routine(function: Function, counts_references: bool = False) -> Function:
    """A function that only kernels call. No fast-math: the compiler must not reorder a sum."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": counts_references}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def allocating(function: Function) -> Function:
    """A routine that makes arrays, and so has to count references."""
    return routine(function, counts_references=True)


class _Arena:
    """Cuts arrays from large pieces, for which numpy asks for huge pages. Weights stream much faster from those."""

    _PIECE = 64 * 2**20

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size + 64 > len(self._rest):
            self._rest = np.empty(max(size + 64, self._PIECE), np.uint8)
        start = -self._rest.ctypes.data % 64
        taken, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return taken


_ARENA = _Arena()


def storage(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, Array]:
    """Untouched memory on a cache line's boundary, as a tensor and as the array that kernels take.

    Numba has no 16-bit floats, so other dtypes stand in.
    """
    if dtype == torch.float16 and not HAS_FLOAT16:
        dtype = torch.float32
    aligned = _ARENA.take(math.prod(shape) * dtype.itemsize)
    stand_in = _STAND_INS[dtype] if dtype in _STAND_INS else np.dtype(str(dtype).removeprefix("torch."))
    return torch.from_numpy(aligned).view(dtype).view(shape), aligned.view(stand_in).reshape(shape)


def floats(tensor: torch.Tensor | None, size: int) -> Array:
    """A float32 copy of a vector, padded with zeros to `size`."""
    _, array = storage((size,), torch.float32)
    array[:] = 0
    if tensor is not None:
        array[: len(tensor)] = tensor.float().numpy()
    return array
