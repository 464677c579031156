"""A CPU's stand-in for a CUDA graph. Around the kernels of a small step, Python costs a quarter as much as they do.

Ops take their results from `output` and fill them through `launch`. While a tape is recorded nothing is launched, and
a result's memory goes to a later op as soon as the step has let go of it, so that a replay stays in the cache.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bulkhead_kernels.cpu.host import Array
from bulkhead_kernels.cpu.playlist import Call, Playlist, is_kernel


class _Tape(TorchFunctionMode):
    """It also takes down what torch does between the kernels."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._buffers: dict[int, Array] = {}  # by address
        self._free: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and args and func is not Tensor.cpu:  # neither a new buffer nor a no-op
            self.calls.append((lambda: result.copy_(func(*args, **kwargs or {})), ()))
        return result

    def output(self, rows: int, width: int) -> Tensor:
        free = self._free[rows, width]
        buffer = free.pop() if free else torch.zeros(size=(rows, width)).numpy()
        self._buffers[buffer.ctypes.data] = buffer
        loan = buffer[...]
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan)

    def unlent(self, argument: Any) -> Any:
        """The buffer behind a result, which the tape can hold without keeping it from later ops."""
        if isinstance(argument, np.ndarray) and (buffer := self._buffers.get(argument.ctypes.data)) is not None:
            return buffer if buffer.shape == argument.shape else argument
        return argument


_recording: list[_Tape] = []


def output(rows: int, width: int) -> Tensor:
    return _recording[0].output(rows, width) if _recording else torch.empty(rows, width)


def launch(function: Callable[..., object], *arguments: Any) -> None:
    if _recording:
        _recording[0].calls.append((function, tuple(map(_recording[0].unlent, arguments))))
    else:
        function(*arguments)


def record(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`work` may read no value on the host, and runs no collective. Each replay overwrites the last one's result."""
    tape = _Tape()
    _recording.append(tape)
    try:
        with tape:
            result = work()
    finally:
        _recording.clear()

    steps: list[Callable[[], object]] = []
    for compiled, group in itertools.groupby(tape.calls, is_kernel):
        calls = list(group)
        steps += [Playlist(calls)] if compiled else [partial(function, *arguments) for function, arguments in calls]

    def replay() -> Tensor:
        for step in steps:
            step()
        return result

    return replay
