"""What only a GPU would show, seen on a CPU by watching torch's operations and the interpreter's launches."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.language import constexpr
from triton.runtime.interpreter import InterpretedFunction

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_SHAPED_BY_VALUES = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "repeat_interleave"}


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def watching(see: Callable[[Any, Any, Any, Any], None]) -> Iterator[None]:
    """`see` is told each operation or launch, its arguments, its keywords and its result."""
    run = InterpretedFunction.run

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            see(func, args, kwargs or {}, result)
            return result

    def launch(*arguments: Any, **options: Any) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter's own work is the device's
            run(*arguments, **options)
            see(lambda *a, **k: InterpretedFunction.run(*a, **k), arguments, options, None)

    with mock.patch.object(InterpretedFunction, "run", launch), Watcher():  # type: ignore[no-untyped-call]
        yield


@contextlib.contextmanager
def host_reads() -> Iterator[list[str]]:
    """Lists each call that would make the host wait for a device."""
    reads: list[str] = []

    class Reader(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.__name__ in _READS:
                reads.append(func.__name__)
            return func(*args, **kwargs or {})

    def see(operation: Any, arguments: Any, _options: Any, _result: Any) -> None:
        name = operation.__name__.partition(".")[0]
        masked = name.startswith("index") and any(index.dtype == torch.bool for index in _tensors(arguments[1]))
        if name in _SHAPED_BY_VALUES or masked:
            reads.append(name)

    with watching(see), Reader():
        yield reads


@contextlib.contextmanager
def specialisations() -> Iterator[set[tuple[object, ...]]]:
    """Collects, of each launch, all that Triton would compile a binary of its own for."""
    found: set[tuple[object, ...]] = set()

    def mark(kernel: Any, name: str, value: object) -> object:
        varies = name in kernel.kwargs["do_not_specialize"]
        if isinstance(value, Tensor):
            return value.dtype, varies or value.data_ptr() % 16 == 0
        if isinstance(value, int) and kernel.fn.__annotations__[name] is not constexpr:
            return varies or (value == 1, value % 16 == 0)
        return value

    def see(_operation: Any, arguments: Any, options: Any, _result: Any) -> None:
        if "grid" in options:
            kernel, *values = arguments
            marks = (mark(kernel, *pair) for pair in zip(kernel.arg_names, values, strict=True))
            found.add((kernel.fn.__name__, *marks, options.get("num_warps"), options.get("num_stages")))

    with watching(see):
        yield found


def record(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """As a CUDA graph: a replay repeats the same operations on the same memory, and none of the Python between them."""
    tape: list[tuple[Any, Any, Any, Any]] = []
    with watching(lambda *entry: tape.append(entry)):
        result = work()

    def replay() -> Tensor:
        for operation, arguments, options, kept in tape:
            for old, new in zip(_tensors(kept), _tensors(operation(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return result

    return replay


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that the tensors which the work makes hold at once."""
    live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    peak = 0

    def see(_operation: Any, arguments: Any, _options: Any, result: Any) -> None:
        nonlocal peak
        given = {tensor.untyped_storage() for tensor in _tensors(arguments)}
        live.update({tensor.untyped_storage() for tensor in _tensors(result)} - given)
        peak = max(peak, sum(storage.nbytes() for storage in live))

    with watching(see):
        work()
    return peak
