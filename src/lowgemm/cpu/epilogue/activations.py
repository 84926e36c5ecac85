"""Smooth functions in float32. The activations are within 1e-6 * (1 + |result|)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from numpy.polynomial import Polynomial

from lowgemm.cpu.codegen import Function, Value, shuffles
from lowgemm.cpu.codegen.rounding import CURRENT_ROUNDING
from lowgemm.model.formats import F32, F64, I32, U16

# Minimax fits, lowest power first. 2**x on [0, 1], to a relative 8e-8, and roughly, to 1.8e-3:
_EXP2 = (0.99999993, 0.69315307, 0.24015362, 0.055826318, 0.0089893397, 0.0018775767)
ROUGH_EXP2 = (1.0017248, 0.65763628, 0.33718944)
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
LEAST_POWER = -125.0  # keeps a result a normal float32
LOG2_E = math.log2(math.e)
_TANH = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)  # Taylor's, in x * x, for |x| under a quarter
_SINE = tuple((-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(8))
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / (2 pi)
_DOWN_AND_QUIETLY = 9  # an immediate of AVX-512


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, x.like(coefficient))
    return result


def exp2(f: Function, x: Value, coefficients: Sequence[float] = _EXP2) -> Value:
    """For x from `LEAST_POWER` to 127. A NaN stays one."""
    if "avx512dq" in f.target.features and x.lanes >= 16:
        return shuffles.concat([_scaled(f, part, coefficients) for part in shuffles.split(x, 16)])
    # The sum is rounded, and its low bits are then the exponent field of the whole part's power.
    whole = x + (magic := 1.5 * 2**23 + 127)
    centred = (Polynomial(coefficients)(Polynomial([0.5, 1])) / math.sqrt(2)).coef
    return _polynomial(x - (whole - magic), list(map(float, centred))) * (
        whole.view(I32) << 23
    ).view(F32)


def _scaled(f: Function, x: Value, coefficients: Sequence[float]) -> Value:
    """AVX-512 splits x and applies its whole part in one instruction each."""

    def instruction(name: str, *args: Value) -> Value:
        rest = x, f.constant(0xFFFF, U16), f.constant(CURRENT_ROUNDING, I32)
        return f.call(f"llvm.x86.avx512.mask.{name}.ps.512", F32, *args, *rest, lanes=16)

    fraction = instruction("reduce", x, f.constant(_DOWN_AND_QUIETLY, I32))
    return instruction("scalef", _polynomial(fraction, coefficients), x)


def exp(f: Function, x: Value) -> Value:
    """Over the whole range, subnormal results included, to a relative 3e-7."""
    x = x.max(-110).min(89)
    power = (x * LOG2_E).nearest_integer()
    # The first part of log(2) has so few bits that its product is exact.
    rest = x - power.to(F32) * 0.693359375 + power.to(F32) * 2.12194440e-4
    first, second = (((half + 127) << 23).view(F32) for half in (power >> 1, power - (power >> 1)))
    return _polynomial(rest, [1 / math.factorial(n) for n in range(8)]) * first * second


def sigmoid(f: Function, x: Value) -> Value:
    small = exp(f, -abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def tanh(f: Function, x: Value) -> Value:
    small = exp2(f, (abs(x) * (-2 * LOG2_E)).max(LEAST_POWER))
    far = ((-small + 1) / (small + 1)).intrinsic("copysign", x)
    return (abs(x) < 0.25).select(x * _polynomial(x * x, _TANH), far)


def sine(x: Value, quarters: int = 0) -> Value:
    """Of x plus that many right angles. Whole turns are taken out exactly, however large x is."""

    def fraction(turns: Value) -> Value:
        magic = turns.like(2.0**52).intrinsic("copysign", turns)
        return (abs(turns) >= 2.0**52).select(turns - turns, turns - (turns + magic - magic))

    # A float32 times 24 bits of the constant is exact in float64.
    pieces = [(_TURNS >> 192 - bits & 0xFFFFFF) * 2.0**-bits for bits in range(24, 193, 24)]
    parts = (fraction(x.to(F64) * piece) for piece in pieces)
    turns = fraction(sum(parts, x.to(F64).like(quarters / 4)))
    mirrored = turns.like(0.5).intrinsic("copysign", turns) - turns
    nearest = (abs(turns) > 0.25).select(mirrored, turns)
    return (nearest * _polynomial(nearest * nearest, _SINE)).to(F32)


def _gelu(f: Function, x: Value) -> Value:
    distance = abs(x).min(_TAIL_END)
    return (-distance).intrinsic("fmuladd", exp2(f, _polynomial(distance, _LOG2_TAIL)), x.max(0))


def _logistic_gate(f: Function, x: Value, slope: Callable[[Value], Value]) -> Value:
    """x / (1 + 2**(-x * slope(|x|))), for a slope of at least 1."""
    distance = abs(x).min(-LEAST_POWER)
    small = exp2(f, (-distance * slope(distance)).max(LEAST_POWER))
    return x.max(0) - distance * small / (small + 1)


def _gelu_tanh(f: Function, x: Value) -> Value:
    # (1 + tanh(u)) / 2 is the logistic function of 2u.
    linear = math.sqrt(8 / math.pi) * LOG2_E
    return _logistic_gate(f, x, lambda t: _polynomial(t * t, (linear, 0.044715 * linear)))


ACTIVATIONS: dict[str, Callable[[Function, Value], Value]] = {
    "relu": lambda f, x: x.max(0),
    "relu6": lambda f, x: x.max(0).min(6),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda f, x: _logistic_gate(f, x, lambda t: t.like(LOG2_E)),
}
