"""Activation functions in float32. The smooth ones are within 1e-6 * (1 + |result|)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lowgemm.cpu.codegen import Value
from lowgemm.model.formats import F32, I32

# Minimax fits, lowest power first. 2**x on [-1/2, 1/2], to a relative 8e-8:
_EXP2 = (1.00000007, 0.693146967, 0.240221194, 0.0555071331, 0.00967555769, 0.00132765108)
# log2 of the normal distribution's tail on [0, 6], weighted so that x * tail is good to 1e-7:
_LOG2_TAIL = (
    -0.9999991,
    -1.1511449,
    -0.45893495,
    -0.0532049539,
    0.00795369429,
    -0.00073229836,
    2.90399954e-05,
)
_TAIL_END = 6.0
_LEAST_POWER = -125.0  # keeps a result a normal float32


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, x.like(coefficient))
    return result


def _exp2(x: Value) -> Value:
    """For x from `_LEAST_POWER` to 0."""
    power = x.nearest_integer()
    return (_polynomial(x - power.to(F32), _EXP2).view(I32) + (power << 23)).view(F32)


def _gelu(x: Value) -> Value:
    distance = abs(x).min(_TAIL_END)
    return x.max(0) - distance * _exp2(_polynomial(distance, _LOG2_TAIL))


def _logistic_gate(x: Value, slope: Callable[[Value], Value]) -> Value:
    """x / (1 + 2**(-x * slope(|x|))), for a slope of at least 1."""
    distance = abs(x).min(-_LEAST_POWER)
    small = _exp2((-distance * slope(distance)).max(_LEAST_POWER))
    return x.max(0) - distance * small / (small + 1)


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is the logistic function of 2u.
    linear = math.sqrt(8 / math.pi) * math.log2(math.e)
    return _logistic_gate(x, lambda t: _polynomial(t * t, (linear, 0.044715 * linear)))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: x.max(0),
    "relu6": lambda x: x.max(0).min(6),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _logistic_gate(x, lambda t: t.like(math.log2(math.e))),
}
