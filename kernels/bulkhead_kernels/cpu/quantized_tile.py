"""A tile of outputs over one slice of quantised weights: at most SLICE columns, all of one group.

With int16 activations, two columns in each 32-bit lane are multiplied and summed exactly. With float32 ones, weights
are widened and summed in index order. Either way an output does not depend on which tile computes it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bulkhead_kernels.cpu.host import HAS_FLOAT16, NATIVE_LANES, PANEL, REGISTERS
from bulkhead_kernels.cpu.integers import WORDS, emit_add_pair_products
from bulkhead_kernels.cpu.pointer import FLOAT, FLOATS, INT32, emit_load, emit_prefetch, emit_read, intrinsic
from bulkhead_kernels.cpu.tile import emit_shapes, no_unrolling
from bulkhead_kernels.cpu.vector import emit_fma, emit_splat

SLICE = 256
"""255 * 32767 * SLICE fits in 32 bits."""

ROWS = REGISTERS // 4
WIDE_ROWS = 0 if NATIVE_LANES == 16 else 2
STAND_INS = {"int8": "int32", "int4": "uint32", "fp8": "uint8"}
"""The dtype of the packed codes tells the tile their kind."""

_SHAPES = [(rows, 1) for rows in range(1, ROWS + 1)] + [(rows, 2) for rows in range(1, WIDE_ROWS + 1)]
_AHEAD = 8192
_SHORTS, _BYTES = (ir.VectorType(element, NATIVE_LANES) for element in (ir.IntType(16), ir.IntType(8)))
_index = cgutils.intp_t


def _widen_fp8(builder: Any, codes: Any) -> Any:
    """A 256th of their values: the bits are moved to where a wider float has them, under its larger exponent bias."""
    if HAS_FLOAT16:
        bits = builder.shl(builder.sext(codes, _SHORTS), ir.Constant(_SHORTS, 7))
        halves = builder.and_(bits, ir.Constant(_SHORTS, ~0x4000))
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), NATIVE_LANES)), FLOATS)
    bits = builder.shl(builder.sext(codes, WORDS), ir.Constant(WORDS, 20))
    floats = builder.bitcast(builder.and_(bits, ir.Constant(WORDS, ~0x78000000)), FLOATS)
    return builder.fmul(floats, ir.Constant(FLOATS, 2.0**112))


def _emit_tile(builder: Any, shape: tuple[int, int], dtypes: tuple[Any, Any, Any], args: Any) -> None:
    rows, panels = shape
    out, x, measures, codes, scales, zeros = (cgutils.unpack_tuple(builder, matrix) for matrix in args[:6])
    fp8, bits = dtypes[0] == types.uint8, 4 if dtypes[0] == types.uint32 else 8
    columns = 1 if fp8 else 32 // bits  # in one element of the codes
    paired = dtypes[2] == types.int16

    def element(matrix: Any, row: int, column: Any) -> Any:
        return builder.gep(matrix[0], [builder.add(builder.mul(_index(row), matrix[1]), column)])

    def of_vector(matrix: Any, vector: int, offset: Any = _index(0)) -> Any:  # noqa: B008
        return element(matrix, vector // 2, builder.add(offset, _index(vector % 2 * NATIVE_LANES)))

    def zero_of(vector: int) -> Any:
        return builder.uitofp(emit_load(builder, of_vector(zeros, vector), _BYTES), FLOATS)

    def weight_of(line: Any, vector: int, field: int) -> Any:
        if fp8:
            return _widen_fp8(builder, emit_load(builder, line, _BYTES))
        shift = ir.Constant(WORDS, field // 2 * bits + field % 2 * 16)
        mask = ir.Constant(WORDS, (2**bits - 1) * (0x10001 if paired else 1))
        code = builder.and_(builder.lshr(emit_load(builder, line, WORDS), shift), mask)
        return code if paired else builder.fsub(builder.sitofp(code, FLOATS), zero_of(vector))

    for matrix in (scales, zeros):
        emit_prefetch(builder, of_vector(matrix, 0, _index(16 * PANEL)))
    vectors = range(2 * panels)
    nothing = ir.Constant(WORDS if paired else FLOATS, None)
    sums = {(row, vector): cgutils.alloca_once_value(builder, nothing) for row in range(rows) for vector in vectors}
    with cgutils.for_range(builder, builder.udiv(args[6], _index(columns))) as loop:
        lines = [of_vector(codes, vector, builder.mul(loop.index, _index(PANEL))) for vector in vectors]
        for line in lines[:: 1 if NATIVE_LANES == 16 and not fp8 else 2]:
            emit_prefetch(builder, builder.gep(line, [_index(_AHEAD if fp8 else _AHEAD // 4)]))
        for field in range(0, columns, 1 + paired):
            weights = [weight_of(line, vector, field) for vector, line in enumerate(lines)]
            column = builder.add(builder.mul(loop.index, _index(columns)), _index(field))
            for row in range(rows):
                scalar = emit_load(builder, element(x, row, column), INT32 if paired else FLOAT)
                value, add = emit_splat(builder, scalar, NATIVE_LANES), emit_add_pair_products if paired else emit_fma
                for vector, weight in enumerate(weights):
                    builder.store(add(builder, value, weight, builder.load(sums[row, vector])), sums[row, vector])
        body = builder.block
    body.terminator.set_metadata("llvm.loop", no_unrolling(builder.module))

    for vector in vectors:
        scale = emit_read(builder, of_vector(scales, vector), dtypes[1], NATIVE_LANES)
        zero = zero_of(vector)
        for row in range(rows):
            unit, minus_sum = (
                emit_splat(builder, builder.load(element(measures, row, _index(i))), NATIVE_LANES) for i in (0, 1)
            )
            total = builder.load(sums[row, vector])
            if fp8:
                total = builder.fmul(total, ir.Constant(FLOATS, 256.0))
            elif paired:
                total = emit_fma(builder, zero, minus_sum, builder.sitofp(total, FLOATS))
            target = builder.bitcast(element(out, row, _index(vector * NATIVE_LANES)), FLOATS.as_pointer())
            result = emit_fma(builder, total, builder.fmul(scale, unit), builder.load(target, align=4))
            builder.store(result, target, align=4)


@intrinsic
def add_slice(_: Any, shape: Any, out: Any, x: Any, measures: Any, codes: Any, scales: Any, zeros: Any, n: Any) -> Any:
    """Adds to `out` the product over n columns. `shape` is the number of rows less one, plus ROWS for two panels.

    The matrices are as in `tile`; those of the weights give the distance between panels. For each row, `measures`
    holds what 1 in x stands for, and the negated sum of x over the slice.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dtypes = (codes[0].dtype, scales[0].dtype, x[0].dtype)
        emit_shapes(builder, args[0], len(_SHAPES), lambda n: _emit_tile(builder, _SHAPES[n], dtypes, args[1:]))

    return types.void(types.intp, out, x, measures, codes, scales, zeros, types.intp), emit
