"""What this card offers, and how kernels are compiled for it."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import triton

Function = TypeVar("Function", bound=Callable[..., Any])

_OLDEST = 80


class Card(NamedTuple):
    capability: int  # 90 is sm_90
    shared_memory: int  # the bytes that one program may use
    processors: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


_INTERPRETER = Card(_OLDEST, 99 * 1024, 4)


@functools.cache
def current_card() -> Card:
    """A worker keeps to one card for life."""
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(driver.get_current_target().arch, properties["max_shared_mem"], properties["multiprocessor_count"])


def obstacle() -> str:
    """Why none of these kernels can run here, if that is so."""
    if not (triton.knobs.runtime.interpret or any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang")))):
        return "the Triton language needs a C compiler to launch kernels; install gcc, or set CC"
    if (capability := current_card().capability) < _OLDEST:
        return f"the card is sm_{capability}, and the kernels need sm_{_OLDEST} or later"
    return ""


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """An entry point. Triton compiles anew for a number that is 1 or a multiple of 16, and for a pointer's alignment.

    That would stall a server, so the arguments that change from step to step are named here, and exempt.
    """
    return cast(Callable[[Callable[..., None]], Any], triton.jit(do_not_specialize=varying))


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, triton.jit(function))


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int) -> int:
    """The sides of a tile are powers of two, and the tensor cores take none under 16."""
    return max(16, 1 << (count - 1).bit_length())
