"""A vector of 16 float32 lanes as a Numba type, with arithmetic operators. LLVM maps it to the host's registers.

Where a vector is expected, a number stands for that number in every lane.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from bulkhead_kernels.cpu.host import routine
from bulkhead_kernels.cpu.pointer import FLOAT, INT32, ROUNDER, Pointer, emit_write, intrinsic

Vector = Any
LANES = 16
_IR = ir.VectorType(FLOAT, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("float32x16")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _IR))


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, lanes), None))


def _emit_call(name: str, builder: Any, *vectors: Any) -> Any:
    kind = vectors[0].type
    function_type = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{kind.count}f32")
    return builder.call(function, vectors)


emit_fma = partial(_emit_call, "fmuladd")


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanewise(emit: Callable[..., Any], arguments: tuple[Any, ...], result: Any = _VECTOR) -> Any:
    """The signature and code of an intrinsic whose arguments are all vectors."""

    def emit_on_vectors(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(arg if arg.type == _IR else emit_splat(builder, arg, LANES) for arg in args))

    return result(*(kind if kind == _VECTOR else types.float32 for kind in arguments)), emit_on_vectors


def _define_operator(name: str, instruction: str) -> None:
    apply = intrinsic(lambda _, a, b: _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), (a, b)))
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


for _names in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(*_names)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _lanewise(lambda builder, x: x, (value,))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _lanewise(emit_fma, (a, b, c))


@intrinsic
def if_at_least(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a >= b, and `otherwise` in the rest, which include those with NaN."""
    return _lanewise(lambda ir_, x, y, p, q: ir_.select(ir_.fcmp_ordered(">=", x, y), p, q), (a, b, then, otherwise))


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """b where either is NaN."""
    return _lanewise(_emit_maximum, (a, b))


@intrinsic
def magnitude(_: Any, vector: Any) -> Any:
    return _lanewise(partial(_emit_call, "fabs"), (vector,))


@intrinsic
def nearest(_: Any, vector: Any) -> Any:
    """The nearest whole numbers, of lanes below 2**22."""
    rounder = ir.Constant(_IR, ROUNDER)
    return _lanewise(lambda builder, x: builder.fsub(builder.fadd(x, rounder), rounder), (vector,))


@intrinsic
def any_at_least(_: Any, a: Any, b: Any) -> Any:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered(">=", x, y), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return _lanewise(emit, (a, b), types.boolean)


def _partners(builder: Any, vector: Any, distance: int) -> Any:
    order = ir.Constant(ir.VectorType(INT32, LANES), [lane ^ distance for lane in range(LANES)])
    return builder.shuffle_vector(vector, vector, order)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _partners(builder, vector, distance))
    return builder.extract_element(vector, INT32(0))


@intrinsic
def add_halves(_: Any, vector: Any) -> Any:
    """Both halves of the result hold the sum."""
    return _lanewise(lambda builder, x: builder.fadd(x, _partners(builder, x, LANES // 2)), (vector,))


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, x: _fold(builder, x, builder.fadd), (vector,), types.float32)


@intrinsic
def lane_max(_: Any, vector: Any) -> Any:
    return _lanewise(lambda builder, x: _fold(builder, x, partial(_emit_maximum, builder)), (vector,), types.float32)


@intrinsic
def _as_exponent(_: Any, vector: Any) -> Any:
    """The floats whose exponent fields are the lanes' lowest bits."""
    words = ir.VectorType(INT32, LANES)
    return _lanewise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, words), ir.Constant(words, 23)), _IR), (vector,))


@intrinsic
def load(_: Any, pointer: Any, index: Any, end: Any, fill: Any) -> Any:
    """The 16 floats from pointer[index]. Lanes at or past `end` are not read, and hold `fill`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, count = builder.gep(args[0], [args[1]]), builder.sub(args[2], args[1])
        result, spill = cgutils.alloca_once(builder, _IR), cgutils.alloca_once(builder, _IR)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, tail):
            with whole:
                builder.store(builder.load(builder.bitcast(source, _IR.as_pointer()), align=4), result)
            with tail:
                builder.store(emit_splat(builder, args[3], LANES), spill)
                cgutils.memcpy(builder, builder.bitcast(spill, source.type), source, count)
                builder.store(builder.load(spill), result)
        return builder.load(result)

    return _VECTOR(pointer, types.intp, types.intp, types.float32), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, end: Any, vector: Any) -> Any:
    """Writes the vector from pointer[index], stopping short of `end`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, count = builder.gep(args[0], [args[1]]), builder.sub(args[2], args[1])
        spill = cgutils.alloca_once(builder, _IR)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, tail):
            with whole:
                builder.store(args[3], builder.bitcast(target, _IR.as_pointer()), align=4)
            with tail:
                builder.store(args[3], spill)
                cgutils.memcpy(builder, target, builder.bitcast(spill, target.type), count)

    return types.void(pointer, types.intp, types.intp, _VECTOR), emit


@intrinsic
def store_rounded(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    """Writes all 16 lanes from pointer[index], as float32 or 16-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_write(builder, builder.gep(args[0], [args[1]]), args[2])

    return types.void(pointer, types.intp, _VECTOR), emit


@routine
def exp(x: Vector) -> Vector:
    """Within two units in the last place. Below -64 it is 0, which keeps slow denormals out; NaN stays NaN."""
    return _bounded_exp(if_at_least(x, 88.0, 88.0, x))


@routine
def _bounded_exp(x: Vector) -> Vector:
    """For x up to 88."""
    rounder = ROUNDER + 127  # for a biased exponent
    biased = fma(x, 1.4426950408889634, rounder)
    whole = biased - rounder
    rest = fma(whole, 2.1219444005469057e-4, fma(whole, -0.693359375, x))  # ln 2, in two parts
    series = fma(fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 0.5), rest, 1.0), rest, 1.0)
    return if_at_least(-64.0, x, 0.0, series * _as_exponent(biased))


@routine
def quick_exp2(x: Vector) -> Vector:
    """For x up to 0, within 3e-6, in few steps that wait for each other. Below -90 it is 0; NaN stays NaN."""
    biased = x + (ROUNDER + 127)
    rest = x - (biased - (ROUNDER + 127))
    square = rest * rest
    series = fma(fma(square, 0.00958285345, fma(rest, 0.0559064276, 0.240240986)), square, fma(rest, 0.693124193, 1.0))
    return if_at_least(-90.0, x, 0.0, series * _as_exponent(biased))


@routine
def tanh(x: Vector) -> Vector:
    return 1.0 - 2.0 / (exp(x + x) + 1.0)


@routine
def largest_magnitude(x: Pointer, size: int) -> np.float32:
    """NaN unless all are finite."""
    peak, zero = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        value = load(x, i, size, 0.0)
        peak = maximum(magnitude(value), peak)
        zero += value * 0.0
    return np.float32(lane_max(peak) + lane_sum(zero))


@routine
def unit_of(x: Pointer, size: int, length: float) -> np.float32:
    """The least unit in which x fits int16 and has no more than that Euclidean length. Not finite unless x is."""
    peak, squares = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        value = load(x, i, size, 0.0)
        peak, squares = maximum(magnitude(value), peak), fma(value, value, squares)
    by_length, by_peak = np.sqrt(lane_sum(squares)) / np.float32(length), lane_max(peak) / np.float32(32766)
    return np.float32((by_peak if by_peak > by_length else by_length) + np.float32(1e-30))


@routine
def round_to(target: Pointer, x: Pointer, size: int, unit: np.float32) -> None:
    """Writes x in that unit, and zeros up to a whole vector."""
    inverse = np.float32(1) / unit
    for i in range(0, size, LANES):
        store_rounded(target, i, load(x, i, size, 0.0) * inverse)


@routine
def peak_of(values: Pointer, count: int) -> float:
    """The largest value; NaN if there is any."""
    peak, invalid = splat(-np.inf), splat(0.0)
    for i in range(0, count, LANES):
        x = load(values, i, count, -np.inf)
        peak = maximum(x, peak)
        invalid = if_at_least(x, -np.inf, invalid, x)
    result: float = lane_max(peak) + lane_sum(invalid)
    return result


@routine
def exponentiate(out: Pointer, values: Pointer, count: int, peak: float, scale: np.float32) -> float:
    """Writes exp((value - peak) * scale), and returns the sum. No value is above the peak."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        mass = _bounded_exp((load(values, i, count, -np.inf) - peak) * scale)
        store(out, i, count, mass)
        total += mass
    result: float = lane_sum(total)
    return result
