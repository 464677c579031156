"""Raw pointers for kernels: unlike array views, they cost no reference counting in an inner loop."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from bulkhead_kernels.cpu.host import FLOAT16

Pointer = Any
FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
_BFLOAT16, _FLOAT16 = types.uint16, from_dtype(FLOAT16)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's decorator: `definition` takes the argument types, and returns a signature and what emits the code."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


def _shaped(element: Any, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def emit_read(builder: Any, address: Any, dtype: Any, lanes: int | None = None) -> Any:
    """Emits the load, as float32, of a scalar or a vector from `host.storage`."""
    element = FLOAT if dtype == types.float32 else ir.HalfType() if dtype == _FLOAT16 else ir.IntType(16)
    stored = builder.load(builder.bitcast(address, _shaped(element, lanes).as_pointer()), align=2)
    floats, words = _shaped(FLOAT, lanes), _shaped(INT32, lanes)
    if dtype == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), ir.Constant(words, 16)), floats)
    if dtype == types.int16:
        return builder.sitofp(stored, floats)
    return builder.fpext(stored, floats) if dtype == _FLOAT16 else stored


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """A pointer `offset` elements into a contiguous array, or past another pointer. The array must outlive it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_array = isinstance(base, types.Array)
        return builder.gep(context.make_array(base)(context, builder, args[0]).data if is_array else args[0], [args[1]])

    return types.CPointer(base.dtype)(base, types.intp), emit


@intrinsic
def distance(_: Any, origin: Any, target: Any) -> Any:
    """How many of its own elements `origin` lies before `target`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, last = (builder.ptrtoint(pointer, cgutils.intp_t) for pointer in args)
        return builder.sdiv(
            builder.sub(last, first), cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(origin.dtype)))
        )

    return types.intp(origin, target), emit


@intrinsic
def read(_: Any, pointer: Any, index: Any) -> Any:
    """pointer[index] as float32, from any stored dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_read(builder, builder.gep(args[0], [args[1]]), pointer.dtype)

    return types.float32(pointer, types.intp), emit


@intrinsic
def write(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """pointer[index] = value, for stored float32, float16 or int16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = args[2]
        if pointer.dtype == _FLOAT16:
            stored = builder.fptrunc(stored, ir.HalfType())
        elif pointer.dtype == types.int16:  # adding this rounds to an integer, and leaves it in the lowest bits
            stored = builder.trunc(builder.bitcast(builder.fadd(stored, FLOAT(1.5 * 2**23)), INT32), ir.IntType(16))
        builder.store(stored, builder.bitcast(builder.gep(args[0], [args[1]]), stored.type.as_pointer()))

    return types.void(pointer, types.intp, types.float32), emit


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Increments counter[0] atomically and returns what it was, so that threads share out uneven work."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, cgutils.intp_t(1), "monotonic")

    return types.intp(counter), emit
