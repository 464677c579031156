"""The one matrix product behind linear layers and both halves of attention.

The right-hand matrix is read in panels of PANEL columns. A tile of outputs stays in registers while it runs down a
panel, so every output is a single chain of multiply-adds in index order, whichever tile computes it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from bulkhead_kernels.cpu.host import NATIVE_LANES, REGISTERS, Array, routine, storage
from bulkhead_kernels.cpu.pointer import FLOAT, INT32, Pointer, at, emit_read, intrinsic
from bulkhead_kernels.cpu.vector import emit_fma, emit_splat

PANEL = 2 * NATIVE_LANES
TILE_ROWS = 12 if REGISTERS == 32 else 6
WIDE_TILE_ROWS = 0 if NATIVE_LANES == 16 else TILE_ROWS // 3
"""With this few rows, one panel has too few independent sums to keep the core busy, and a tile takes two.

Where a panel is a whole cache line wide, memory is the limit anyway, and delivers one stream faster than two.
"""

_SHAPES = [(rows, 1) for rows in range(1, TILE_ROWS + 1)] + [(rows, 2) for rows in range(1, WIDE_TILE_ROWS + 1)]
_FLOATS = ir.VectorType(FLOAT, NATIVE_LANES)

Matrix = tuple[Pointer, int]
"""The first element, and the distance between rows."""
Shape = tuple[int, int, int]


def pack_panels(matrix: Tensor) -> Array:
    """[out, depth] as [panels, depth, PANEL], with zeros past the last output."""
    whole, rest = divmod(len(matrix), PANEL)
    packed, panels = storage((whole + (rest > 0), matrix.shape[1], PANEL), matrix.dtype)
    packed[:whole] = matrix[: whole * PANEL].unflatten(0, (whole, PANEL)).transpose(1, 2)
    if rest:
        packed[whole] = 0
        packed[whole, :, :rest] = matrix[whole * PANEL :].T
    return panels


def emit_prefetch(builder: Any, address: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(prefetch, [builder.bitcast(address, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)])


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda context, builder, signature, args: emit_prefetch(builder, args[0])


def emit_shapes(builder: Any, chosen: Any, shapes: list[tuple[int, int]], emit: Callable[[int, int], None]) -> None:
    """Emits a tile of each shape, and runs that of shapes[chosen]."""
    done = builder.append_basic_block()
    switch = builder.switch(chosen, done)
    for number, shape in enumerate(shapes):
        case = builder.append_basic_block()
        switch.add_case(number, case)
        builder.position_at_end(case)
        emit(*shape)
        builder.branch(done)
    builder.position_at_end(done)


def no_unrolling(module: Any) -> Any:
    """Unrolled, some tiles run out of registers and take twice as long."""
    hints = ir.MDValue(module, [], str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    return hints


def _emit_tile(builder: Any, rows: int, panels: int, dtype: Any, args: Any) -> None:
    out, start, x, w = (cgutils.unpack_tuple(builder, matrix) for matrix in args[:4])
    panel_stride, depth, ahead = args[4:]
    index = cgutils.intp_t

    def element(matrix: Any, row: Any, column: Any) -> Any:
        return builder.gep(matrix[0], [builder.add(builder.mul(row, matrix[1]), column)])

    def outputs(matrix: Any, row: int, vector: int) -> Any:
        return builder.bitcast(element(matrix, index(row), index(vector * NATIVE_LANES)), _FLOATS.as_pointer())

    cells = [(row, vector) for row in range(rows) for vector in range(2 * panels)]
    sums = {cell: cgutils.alloca_once_value(builder, builder.load(outputs(start, *cell), align=4)) for cell in cells}
    with cgutils.for_range(builder, depth) as loop:
        weights = []
        for panel in range(panels):
            line = element(w, loop.index, builder.mul(index(panel), panel_stride))
            emit_prefetch(builder, builder.gep(line, [ahead]))
            weights += [
                emit_read(builder, builder.gep(line, [index(i)]), dtype, NATIVE_LANES) for i in (0, NATIVE_LANES)
            ]
        for row in range(rows):
            value = emit_splat(builder, builder.load(element(x, index(row), loop.index)), NATIVE_LANES)
            for vector, weight in enumerate(weights):
                total = sums[row, vector]
                builder.store(emit_fma(builder, value, weight, builder.load(total)), total)
        body = builder.block
    body.terminator.set_metadata("llvm.loop", no_unrolling(builder.module))
    for cell in cells:
        builder.store(builder.load(sums[cell]), outputs(out, *cell), align=4)


@intrinsic
def _tile(_: Any, shape: Any, out: Any, start: Any, x: Any, w: Any, panel_stride: Any, depth: Any, ahead: Any) -> Any:
    """Runs the unrolled tile of _SHAPES[shape]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_shapes(
            builder, args[0], _SHAPES, lambda rows, panels: _emit_tile(builder, rows, panels, w[0].dtype, args[1:])
        )

    return types.void(types.intp, out, start, x, w, types.intp, types.intp, types.intp), emit


@routine
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    return at(matrix[0], row * matrix[1] + column), matrix[1]


@routine
def multiply(out: Matrix, start: Matrix, x: Matrix, w: Matrix, shape: Shape, steps: tuple[int, int]) -> None:
    """out = start + x @ w, where shape is (rows, depth, panels).

    `start` may be `out`. `steps` is the distance between w's panels, and how far ahead of each read of w to prefetch.
    """
    rows, depth, panels = shape
    panel_stride, ahead = steps
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    height = (rows + tiles - 1) // tiles
    panel = 0
    while panel < panels:
        wide = rows <= WIDE_TILE_ROWS and panel + 1 < panels
        for row in range(0, rows, height):
            _tile(
                min(height, rows - row) - 1 + wide * TILE_ROWS,
                _from(out, row, panel * PANEL),
                _from(start, row, panel * PANEL),
                _from(x, row, 0),
                _from(w, 0, panel * panel_stride),
                panel_stride,
                depth,
                ahead,
            )
        panel += 1 + wide
