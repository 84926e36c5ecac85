"""Activation functions in plain float32 arithmetic, which gives the same bits on every CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from lowgemm.cpu.codegen.values import F32, I32, Value

# Abramowitz and Stegun 7.1.26: erfc(x) = t * p(t) * exp(-x * x) to 1.5e-7, t = 1 / (1 + c * x).
_ERFC_C = 0.3275911
_ERFC_P = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

_EXP_P = [1 / math.factorial(n) for n in range(7)]  # good to 1.3e-7 within log(2) / 2 of zero
_EXP_FLOOR = -87.0  # keeps the result a normal float32
_LN2_HEAD = 0.693359375  # has so few bits that its multiples are exact


def round_to_integer(x: Value) -> Value:
    """The nearest integer, ties to even, for |x| under a quarter of 2**(bits of precision).

    Adding 1.5 * 2**23 (or 2**52) makes the float unit round, and leaves the integer in the low
    bits. Unlike a rounding instruction, this is in every CPU's baseline.
    """
    integer = np.dtype(f"i{x.dtype.itemsize}")
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    return (x + magic).view(integer) - magic.view(integer)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp(x: Value) -> Value:
    """For x <= 0. Results under about 1e-38 are zero."""
    clamped = x.max(_EXP_FLOOR)
    power = round_to_integer(clamped * math.log2(math.e))
    real = power.to(F32)
    rest = clamped - real * _LN2_HEAD - real * (math.log(2) - _LN2_HEAD)
    scaled = _polynomial(rest, _EXP_P).view(I32) + (power << 23)
    return (x < _EXP_FLOOR).select(0, scaled.view(F32))


def _gate(x: Value, tail: Value) -> Value:
    """x * cdf(x) for a symmetric distribution, given cdf(-|x|)."""
    return x * (x < 0).select(tail, -tail + 1)


def _logistic_tail(x: Value) -> Value:
    small = _exp(-abs(x))
    return small / (small + 1)


def _gelu(x: Value) -> Value:
    t = x.like(1) / (abs(x) * (_ERFC_C / math.sqrt(2)) + 1)
    return _gate(x, t * _polynomial(t, [p / 2 for p in _ERFC_P]) * _exp(x * x * -0.5))


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is the logistic function of 2u.
    return _gate(x, _logistic_tail((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": lambda x: x.max(0),
    "relu6": lambda x: x.max(0).min(6),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _gate(x, _logistic_tail(x)),
}
