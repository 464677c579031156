"""Calls a list of kernels with no Python between them.

Numba passes each field of an array as a machine word of its own. Linux's calling conventions fill the integer registers
and then the stack with those, put floats in other registers, and ignore what is left over. So one call, with as many
words and floats as any kernel takes, serves them all.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from bulkhead_kernels.cpu.host import Array
from bulkhead_kernels.cpu.pointer import INT32, at, intrinsic

Call = tuple[Any, tuple[Any, ...]]

_WORDS, _FLOATS = 112, 8
_RETURNED = (0, -2)  # Numba's statuses of a function that did not raise
_ADDRESSES: dict[tuple[object, ...], int] = {}


def is_kernel(call: Call) -> bool:
    return isinstance(call[0], numba.core.dispatcher.Dispatcher)


def _address(function: Any, arguments: tuple[Any, ...]) -> int:
    key = (function, *((a.dtype, a.ndim, a.flags.num) if isinstance(a, np.ndarray) else type(a) for a in arguments))
    if key not in _ADDRESSES:
        signature = tuple(map(numba.typeof, arguments))
        function.compile(signature)
        compiled = function.overloads[signature]
        _ADDRESSES[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _ADDRESSES[key]


class Playlist:
    def __init__(self, calls: list[Call]) -> None:
        """The kernels return nothing, and take arrays, Python's integers and its floats."""
        self._calls = calls  # which keeps the arrays
        self._table = _tabulate(self._calls)

    def __call__(self) -> None:
        _play(*self._table)


def _tabulate(calls: list[Call]) -> tuple[Array, Array]:
    words, floats = np.zeros((len(calls), 1 + _WORDS), np.int64), np.zeros((len(calls), _FLOATS))
    for number, (function, arguments) in enumerate(calls):
        integers = [_address(function, arguments)]
        for a in arguments:
            if isinstance(a, np.ndarray):  # with no owner, so that no reference is counted
                integers += (0, 0, a.size, a.itemsize, a.ctypes.data, *a.shape, *a.strides)
            elif not isinstance(a, float):
                integers.append(a)
        reals = [a for a in arguments if isinstance(a, float)]
        words[number, : len(integers)], floats[number, : len(reals)] = integers, reals
    return words, floats


@intrinsic
def _call(_: Any, words: Any, floats: Any) -> Any:
    """The first word is the kernel's address. Returns its status."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, *integers = (builder.load(cgutils.gep(builder, args[0], i)) for i in range(1 + _WORDS))
        reals = [builder.load(cgutils.gep(builder, args[1], i)) for i in range(_FLOATS)]
        result, exception = (cgutils.alloca_once(builder, cgutils.voidptr_t) for _ in range(2))
        passed = [result, exception, *reals, *integers]
        function_type = ir.FunctionType(INT32, [value.type for value in passed])
        return builder.call(builder.inttoptr(address, function_type.as_pointer()), passed)

    return types.int32(words, floats), emit


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _play(words: Array, floats: Array) -> None:
    for number in range(len(words)):
        if _call(at(words, number * words.shape[1]), at(floats, number * _FLOATS)) not in _RETURNED:
            raise RuntimeError("a kernel failed, most likely for want of memory")
