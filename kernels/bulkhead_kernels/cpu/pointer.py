"""Raw pointers for kernels: unlike array views, they cost no reference counting in an inner loop."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

from bulkhead_kernels.cpu.host import FLOAT16, NATIVE_LANES

Pointer = Any
FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, NATIVE_LANES)
INT32 = ir.IntType(32)
ROUNDER = 1.5 * 2**23
"""Adding it to a float32 rounds to an integer, and leaves that in the lowest bits."""
_BFLOAT16, _FLOAT16 = types.uint16, from_dtype(FLOAT16)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's decorator: `definition` takes the argument types, and returns a signature and what emits the code."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


def _shaped(element: Any, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def emit_prefetch(builder: Any, address: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)])


def emit_read(builder: Any, address: Any, dtype: Any, lanes: int | None = None) -> Any:
    """Emits the load, as float32, of a scalar or a vector from `host.storage`."""
    element = FLOAT if dtype == types.float32 else ir.HalfType() if dtype == _FLOAT16 else ir.IntType(16)
    stored = emit_load(builder, address, _shaped(element, lanes))
    floats, words = _shaped(FLOAT, lanes), _shaped(INT32, lanes)
    if dtype == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), ir.Constant(words, 16)), floats)
    return builder.fpext(stored, floats) if dtype == _FLOAT16 else stored


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """A pointer `offset` elements into a contiguous array, or past another pointer. The array must outlive it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_array = isinstance(base, types.Array)
        return builder.gep(context.make_array(base)(context, builder, args[0]).data if is_array else args[0], [args[1]])

    return types.CPointer(base.dtype)(base, types.intp), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, signature, args: emit_prefetch(builder, args[0])


@intrinsic
def read(_: Any, pointer: Any, index: Any) -> Any:
    """pointer[index] as float32, from any stored dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_read(builder, builder.gep(args[0], [args[1]]), pointer.dtype)

    return types.float32(pointer, types.intp), emit


def emit_write(builder: Any, address: Any, value: Any) -> None:
    """Emits the store of a float32 scalar or vector, as float32 or rounded to 16-bit integers."""
    if address.type.pointee != FLOAT:
        lanes = getattr(value.type, "count", None)
        words = builder.bitcast(builder.fadd(value, ir.Constant(value.type, ROUNDER)), _shaped(INT32, lanes))
        value = builder.trunc(words, _shaped(address.type.pointee, lanes))
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)


@intrinsic
def write(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """pointer[index] = value, for stored float32 or int16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_write(builder, builder.gep(args[0], [args[1]]), args[2])

    return types.void(pointer, types.intp, types.float32), emit


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Increments counter[0] atomically and returns what it was, so that threads share out uneven work."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, cgutils.intp_t(1), "monotonic")

    return types.intp(counter), emit
