"""Triton's interpreter, made to compute as a card does, and to notice what a card would not forgive."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_Builder, _Executor = interpreter.InterpreterBuilder, interpreter.GridExecutor


@contextlib.contextmanager
def as_a_card() -> Iterator[None]:
    launch, convert, patch_language = _Executor.__call__, interpreter._convert_float, interpreter._patch_lang
    patched: set[str] = set()

    def launch_quietly(*arguments: Any, **options: Any) -> None:
        patched.clear()
        with np.errstate(all="ignore"):
            launch(*arguments, **options)

    def convert_rightly(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        """The interpreter's own rounding to FP8 drops the carry into the exponent."""
        if target == tl.float8e4nv:
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(values, source, target, rounding)

    def operand(tile: Any) -> Any:
        return convert(tile.data, tile.dtype, tl.float16, None).view(np.float16) if tile.dtype.is_fp8() else tile.data

    def dot(self: Any, left: Any, right: Any, total: Any, *_: Any) -> Any:
        """An element must not depend on its tile's shape. In float32, numpy's would."""
        product = np.matmul(operand(left), operand(right), dtype=np.float64) + total.data
        return interpreter.TensorHandle(product.astype(np.float32), tl.float32)

    def patch_once(function: Any) -> Any:
        """The interpreter would go through the whole language again at every call of a routine."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    with (
        mock.patch.object(_Executor, "__call__", launch_quietly),
        mock.patch.object(_Builder, "create_dot", dot),
        mock.patch.multiple(interpreter, _convert_float=convert_rightly, _patch_lang=patch_once),
    ):
        yield


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A kernel that reads or writes outside the tensors that it was given raises IndexError."""
    launch, load, store = _Executor.__call__, _Builder.create_masked_load, _Builder.create_masked_store
    spans: list[tuple[int, int]] = []

    def launch_within(self: Any, *arguments: Any, **options: Any) -> None:
        spans[:] = [_span(tensor) for tensor in arguments if isinstance(tensor, torch.Tensor) and tensor.numel()]
        launch(self, *arguments, **options)

    def check(pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        ends = (int(addresses.min()), int(addresses.max())) if addresses.size else None
        if ends and not any(first <= ends[0] and ends[1] < end for first, end in spans):
            raise IndexError("the kernel reached outside its tensors")

    def checked_load(self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    with (
        mock.patch.object(_Executor, "__call__", launch_within),
        mock.patch.multiple(_Builder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
