"""The one matrix product behind linear layers and both halves of attention.

The right-hand matrix is read in panels of PANEL columns, and a panel in runs, which may lie anywhere: a list gives
their places in the order of use. A tile of outputs stays in registers while it goes down a panel, so every output is a
single sum in index order, whichever tile computes it. The type of x decides what is multiplied (see `turns`).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bulkhead_kernels.cpu.host import NATIVE_LANES, PANEL, routine
from bulkhead_kernels.cpu.pointer import FLOATS, Pointer, at, emit_load, emit_prefetch, intrinsic
from bulkhead_kernels.cpu.turns import TURNS
from bulkhead_kernels.cpu.vector import emit_fma, emit_splat

Matrix = tuple[Pointer, int]
"""The first element, and the distance between rows."""
Pair = tuple[int, int]
Runs = tuple[Pointer, Pointer, int]
"""An origin, the list of the runs' distances from it in whole runs, and how many entries further on to prefetch."""

NEAR = 3
"""How many runs ahead a lone tile prefetches, which only streams. Several take long enough to fetch much more."""

_index = cgutils.intp_t


def emit_shapes(builder: Any, chosen: Any, count: int, emit: Callable[[int], None]) -> None:
    """Emits a tile of each shape from 0 to count - 1, and runs the chosen one."""
    done = builder.append_basic_block()
    switch = builder.switch(chosen, done)
    for shape in range(count):
        case = builder.append_basic_block()
        switch.add_case(shape, case)
        builder.position_at_end(case)
        emit(shape)
        builder.branch(done)
    builder.position_at_end(done)


def no_unrolling(module: Any) -> Any:
    """Unrolled, some tiles run out of registers and take twice as long."""
    hints = ir.MDValue(module, [], str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    return hints


def _emit_tile(builder: Any, rows: int, dtypes: tuple[Any, Any], args: Any) -> None:
    out, start, x, units, (origin, places, ahead), (part, parts) = (cgutils.unpack_tuple(builder, a) for a in args[:6])
    scales, depth = args[6:]
    turn = TURNS[dtypes[0]]

    def element(matrix: Any, row: int, column: Any) -> Any:
        return builder.gep(matrix[0], [builder.add(builder.mul(_index(row), matrix[1]), column)])

    def run_at(number: Any) -> Any:
        return builder.gep(
            origin, [builder.mul(builder.load(builder.gep(places, [number])), _index(turn.weights * turn.in_run))]
        )

    def divide_up(count: Any, size: Any) -> Any:
        return builder.udiv(builder.add(count, builder.sub(size, _index(1))), size)

    # Each of a panel's tiles prefetches its own part of what comes next, so that memory is kept evenly busy.
    turn_bytes = turn.weights * (2 if isinstance(dtypes[1], types.Record) else dtypes[1].bitwidth // 8)
    pace, turns = divide_up(_index(turn_bytes), parts), divide_up(depth, _index(turn.columns))
    skipped = builder.mul(part, _index(turn.in_run))
    firsts = [turn.first(builder, element(units, row, _index(0))) for row in range(rows)]
    sums = [[cgutils.alloca_once_value(builder, first) for _ in range(2)] for first in firsts]
    for per_column in (scales, start[0]):
        emit_prefetch(builder, builder.gep(per_column, [_index(2 * PANEL)]))
    with cgutils.for_range(builder, divide_up(turns, _index(turn.in_run))) as run:
        weights = run_at(run.index)
        fetched = builder.bitcast(run_at(builder.add(run.index, ahead)), cgutils.voidptr_t)
        inputs = [element(x, row, builder.mul(run.index, _index(turn.inputs_in_run))) for row in range(rows)]
        count = _index(turn.in_run)
        if not turn.whole_runs:
            left = builder.sub(turns, builder.mul(run.index, count))
            count = builder.select(builder.icmp_signed("<", left, count), left, count)
        with cgutils.for_range(builder, count) as loop:
            wanted = builder.gep(fetched, [builder.mul(builder.add(skipped, loop.index), pace)])
            emit_prefetch(builder, wanted)
            with builder.if_then(builder.icmp_signed(">", pace, _index(64))):
                for offset in range(64, turn_bytes, 64):
                    emit_prefetch(builder, builder.gep(wanted, [_index(offset)]))
            line = builder.gep(weights, [builder.mul(loop.index, _index(turn.weights))])
            turn.emit(builder, sums, inputs, loop.index, line, dtypes[1])
            body = builder.block
        body.terminator.set_metadata("llvm.loop", no_unrolling(builder.module))

    columns = [_index(0), _index(NATIVE_LANES)]
    factors = [emit_load(builder, builder.gep(scales, [column]), FLOATS) for column in columns]
    for row in range(rows):
        unit = emit_splat(builder, builder.load(element(units, row, _index(0))), NATIVE_LANES)
        for column, factor, place in zip(columns, factors, sums[row], strict=True):
            total = builder.load(place)
            total = total if total.type == FLOATS else builder.sitofp(total, FLOATS)
            before = emit_load(builder, element(start, row, column), FLOATS)
            target = builder.bitcast(element(out, row, column), FLOATS.as_pointer())
            builder.store(emit_fma(builder, total, builder.fmul(factor, unit), before), target, align=4)


@intrinsic
def _tile(
    _: Any, rows: Any, out: Any, start: Any, x: Any, units: Any, w: Any, share: Any, scales: Any, depth: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dtypes, shape = (x[0].dtype, w[0].dtype), builder.sub(args[0], _index(1))
        emit_shapes(builder, shape, TURNS[dtypes[0]].rows, lambda n: _emit_tile(builder, n + 1, dtypes, args[1:]))

    return types.void(types.intp, out, start, x, units, w, share, scales, types.intp), emit


@intrinsic
def geometry(_: Any, x: Any) -> Any:
    """The most rows in a tile, and the columns and the elements of x in a run."""
    turn, result = TURNS[x.dtype], types.UniTuple(types.intp, 3)
    values = [_index(turn.rows), _index(turn.columns * turn.in_run), _index(turn.inputs_in_run)]
    return result(x), lambda context, builder, signature, args: context.make_tuple(builder, result, values)


@routine
def from_cell(matrix: Matrix, row: int, column: int) -> Matrix:
    return at(matrix[0], row * matrix[1] + column), matrix[1]


@routine
def multiply(
    out: Matrix, start: Matrix, x: Matrix, units: Matrix, w: Runs, scales: Matrix, shape: Pair, depth: Pair
) -> None:
    """out = start + the sum over slices of (x @ w) * units * scales. `start` may be `out`.

    `shape` is (rows, panels), and `depth` the columns of x and of a slice, which starts a run. `units` is [rows,
    slices], and `scales` is [panels, slices * PANEL].
    """
    (rows, panels), (columns, size) = shape, depth
    most_rows, run, inputs = geometry(x[0])
    tiles, runs = (rows + most_rows - 1) // most_rows, (columns + run - 1) // run
    height, taller = divmod(rows, tiles)
    for panel in range(panels):
        first = number = 0
        while first < columns:
            for tile in range(tiles):
                row = tile * height + min(tile, taller)
                _tile(
                    height + (tile < taller),
                    from_cell(out, row, panel * PANEL),
                    from_cell(out if first else start, row, panel * PANEL),
                    from_cell(x, row, first // run * inputs),
                    from_cell(units, row, number),
                    (w[0], at(w[1], panel * runs + first // run), w[2]),
                    (tile, tiles),
                    at(scales[0], panel * scales[1] + number * PANEL),
                    min(size, columns - first),
                )
            first, number = first + size, number + 1
