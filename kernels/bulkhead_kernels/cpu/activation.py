"""The MLP's activation, fused with its gate: float32 [rows, width] or [rows, 2 * width] to [rows, width]."""

from typing import get_args

from numba import prange
from torch import Tensor

from bulkhead_kernels.cpu.host import FEW, Array, kernel, routine, signed
from bulkhead_kernels.cpu.pointer import at
from bulkhead_kernels.cpu.tape import launch, output
from bulkhead_kernels.cpu.vector import LANES, Vector, exp, fma, if_at_least, load, store, tanh
from bulkhead_kernels.ops import ActivationKind

_CODES = {kind: code for code, kind in enumerate(get_args(ActivationKind))}
_SILU, _GELU, _GELU_TANH, _TANH = (_CODES[kind] for kind in ("silu", "gelu", "gelu_tanh", "tanh"))


def activate(x: Tensor, kind: ActivationKind, gated: bool) -> Tensor:
    values = x.numpy()
    out = output(len(values), values.shape[1] // (1 + gated))
    launch(_activate, out.numpy(), values, _CODES[kind], gated)
    return out


@routine
def _normal_cdf(x: Vector) -> Vector:
    """Formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    z = if_at_least(x, 0.0, x, 0.0 - x) * 0.7071067811865476
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * exp(0.0 - z * z) * 0.5
    return if_at_least(x, 0.0, 1.0 - tail, tail)


@routine
def _activate_row(row: int, out: Array, x: Array, code: int, gated: bool) -> None:
    width = out.shape[1]
    source = at(x, row * x.shape[1])
    for i in range(0, width, LANES):
        value = load(source, i, width, 0.0)
        if code == _SILU:
            value /= 1.0 + exp(0.0 - value)
        elif code == _GELU:
            value *= _normal_cdf(value)
        elif code == _GELU_TANH:
            value /= 1.0 + exp(fma(value * value, 0.044715, 1.0) * value * -1.5957691216057308)
        elif code == _TANH:
            value = tanh(value)
        else:
            value = if_at_least(0.0, value, 0.0, value)
        if gated:
            value *= load(at(source, width), i, width, 0.0)
        store(at(out, row * width), i, width, value)


@kernel
def _activate(out: Array, x: Array, code: int, gated: bool) -> None:
    if x.size < FEW:
        for row in range(len(x)):
            _activate_row(row, out, x, code, gated)
    else:
        for shared_row in prange(len(x)):
            _activate_row(signed(shared_row), out, x, code, gated)
