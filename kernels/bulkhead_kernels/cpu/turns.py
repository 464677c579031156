"""One turn of a tile's inner loop, for each type of x: it adds a few columns' products to two vectors of sums a row."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bulkhead_kernels.cpu.host import NATIVE_LANES, PANEL, REGISTERS
from bulkhead_kernels.cpu.integers import WORDS, emit_add_byte_products, emit_add_pair_products
from bulkhead_kernels.cpu.pointer import FLOAT, FLOATS, INT32, emit_load, emit_read
from bulkhead_kernels.cpu.vector import LANES, emit_fma, emit_splat
from bulkhead_kernels.quantized import OCTET_BLOCK

RUN = 32
"""Columns in a run of float32 or int16 x."""

_index = cgutils.intp_t


class Turn(NamedTuple):
    rows: int  # the most whose sums fit in registers
    columns: int
    weights: int  # elements
    in_run: int
    inputs_in_run: int  # elements of x
    first: Callable[[Any, Any], Any]  # a row's sums at the start, given where its unit is
    emit: Callable[[Any, list[list[Any]], list[Any], Any, Any, Any], None]
    whole_runs: bool = False  # the last one too


def _input(builder: Any, row: Any, kind: Any, number: Any, offset: int = 0) -> Any:
    """A 32-bit element of x, in every lane."""
    elements = builder.gep(builder.bitcast(row, kind.as_pointer()), [builder.add(number, _index(offset))])
    return emit_splat(builder, emit_load(builder, elements, kind), NATIVE_LANES)


def _words(builder: Any, line: Any, count: int) -> list[Any]:
    vectors = builder.bitcast(line, WORDS.as_pointer())
    return [emit_load(builder, builder.gep(vectors, [_index(number)]), WORDS) for number in range(count)]


def _add_products(
    builder: Any, sums: list[list[Any]], values: Iterable[Any], weights: list[Any], add: Callable[..., Any]
) -> None:
    """`values` is lazy, so that each row's is loaded only when it is needed."""
    for value, totals in zip(values, sums, strict=True):
        for weight, total in zip(weights, totals, strict=True):
            builder.store(add(builder, value, weight, builder.load(total)), total)


def _floats(builder: Any, sums: list[list[Any]], x: list[Any], number: Any, line: Any, dtype: Any) -> None:
    """Weights of any float type, as [column, PANEL]."""
    weights = [emit_read(builder, builder.gep(line, [_index(i)]), dtype, NATIVE_LANES) for i in (0, NATIVE_LANES)]
    _add_products(builder, sums, (_input(builder, row, FLOAT, number) for row in x), weights, emit_fma)


def _pairs(builder: Any, sums: list[list[Any]], x: list[Any], number: Any, line: Any, _: Any) -> None:
    """int16 weights, as [column / 2, PANEL, 2]."""
    values = (_input(builder, row, INT32, number) for row in x)
    _add_products(builder, sums, values, _words(builder, line, 2), emit_add_pair_products)


def _octets(builder: Any, sums: list[list[Any]], x: list[Any], number: Any, line: Any, _: Any) -> None:
    """Two octets, laid out as `coarse` says. The instruction that widens their sums also multiplies by their steps."""
    apart = LANES // 4  # a row's words for this turn
    partials = [[cgutils.alloca_once_value(builder, ir.Constant(WORDS, None)) for _ in range(2)] for _ in x]
    for quarter in range(4):
        weights = _words(builder, builder.gep(line, [_index(quarter * PANEL)]), 2)
        values = (_input(builder, row, INT32, number, quarter * apart) for row in x)
        _add_products(builder, partials, values, weights, emit_add_byte_products)
    for row, totals, products in zip(x, sums, partials, strict=True):
        steps = _input(builder, row, INT32, number, 4 * apart)
        _add_products(builder, [totals], [steps], list(map(builder.load, products)), emit_add_pair_products)


def _after_unit(builder: Any, unit: Any) -> Any:
    return builder.fptosi(_input(builder, unit, FLOAT, _index(1)), WORDS)


TURNS = {
    types.float32: Turn(3 * REGISTERS // 8, 1, PANEL, RUN, RUN, lambda *_: ir.Constant(FLOATS, None), _floats),
    types.int16: Turn(3 * REGISTERS // 8, 2, 2 * PANEL, RUN // 2, RUN, lambda *_: ir.Constant(WORDS, None), _pairs),
    types.uint16: Turn(REGISTERS // 4 - 1, 16, 4 * PANEL, OCTET_BLOCK // 16, 3 * LANES, _after_unit, _octets, True),
}
