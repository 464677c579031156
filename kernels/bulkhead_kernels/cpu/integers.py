"""Emits products of small integers, on vectors of 32-bit lanes. Without the instruction for one, it is spelt out."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from bulkhead_kernels.cpu.host import BYTE_PRODUCT, NATIVE_LANES, PAIR_PRODUCT, REGISTERS
from bulkhead_kernels.cpu.pointer import INT32

WORDS = ir.VectorType(INT32, NATIVE_LANES)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * NATIVE_LANES)
_QUADS = ir.VectorType(ir.IntType(8), 4 * NATIVE_LANES)


def _call(builder: Any, instruction: str, result: Any, operands: Any, a: Any, b: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [operands] * 2), instruction)
    return builder.call(function, [builder.bitcast(a, operands), builder.bitcast(b, operands)])


def _fenced(builder: Any, total: Any) -> Any:
    """Integer sums may be reordered, and LLVM does it until 16 registers no longer hold them. This it cannot pass."""
    fence = ir.FunctionType(WORDS, [WORDS])
    return builder.asm(fence, "", "=x,0", [total], side_effect=True) if REGISTERS == 16 else total


def emit_add_pair_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """Each lane of a and b holds two int16."""
    if PAIR_PRODUCT:
        return _fenced(builder, builder.add(total, _call(builder, PAIR_PRODUCT, WORDS, _PAIRS, a, b)))
    half = ir.Constant(WORDS, 16)
    low = builder.mul(*(builder.ashr(builder.shl(x, half), half) for x in (a, b)))
    return builder.add(total, builder.add(low, builder.mul(*(builder.ashr(x, half) for x in (a, b)))))


def emit_add_byte_products(builder: Any, signed: Any, unsigned: Any, total: Any) -> Any:
    """Each half of a lane holds two bytes, and in `total` an int16, which the sum must fit."""
    total, half = builder.bitcast(total, _PAIRS), ir.Constant(_PAIRS, 8)
    if BYTE_PRODUCT:
        total = builder.add(total, _call(builder, BYTE_PRODUCT, _PAIRS, _QUADS, unsigned, signed))
        return _fenced(builder, builder.bitcast(total, WORDS))
    a, b = builder.bitcast(unsigned, _PAIRS), builder.bitcast(signed, _PAIRS)
    for x, y in ((a, b), (builder.shl(a, half), builder.shl(b, half))):
        total = builder.add(total, builder.mul(builder.lshr(x, half), builder.ashr(y, half)))
    return builder.bitcast(total, WORDS)
