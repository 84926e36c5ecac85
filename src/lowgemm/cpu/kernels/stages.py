"""The output stages as vector code. `reference.py` defines what each must give."""

from __future__ import annotations

from collections.abc import Callable

from lowgemm.cpu.codegen import halves
from lowgemm.cpu.codegen.values import F32, F64, I32, I64, DType, Value
from lowgemm.cpu.kernels.activations import ACTIVATIONS, round_to_integer
from lowgemm.model.problem import BFLOAT16, StageKind

_JUST_UNDER_HALF = 0.5 - 2**-54  # adding 0.5 itself would round 0.49999999999999994 up


def apply(kind: StageKind, acc: Value, parameters: dict[str, Value]) -> Value:
    """The stage's result, in range for its type, for a vector of sums."""
    result = _STAGES[kind.name](kind, acc, **parameters)
    return halves.to_bfloat16(result) if kind.dtype == BFLOAT16 else result


def _requantize(kind: StageKind, acc: Value, zero: Value, **scaling: Value) -> Value:
    assert kind.dtype is not None
    # Narrowing first leaves fewer vectors to add to, and the sum wraps into range.
    return _scaled(kind.variant, acc, zero.dtype, **scaling).to(kind.dtype) + zero.to(kind.dtype)


def _scaled(
    rounding: str | None,
    acc: Value,
    whole: DType,
    scale: Value,
    low: Value,
    high: Value,
    exponent: Value | None = None,
) -> Value:
    """`low` and `high` bound the result, in a type that holds them."""
    if exponent is None:
        real = (acc.to(scale.dtype) * scale).to(low.dtype).max(low).min(high)
        if rounding == "half_even":
            return round_to_integer(real).to(whole)
        return (real + real.like(_JUST_UNDER_HALF).intrinsic("copysign", real)).to(whole)
    alternate = zip(*map(_even_and_odd, (acc, scale, exponent, low, high)), strict=True)
    even, odd = (_fixed_point(rounding, *lanes) for lanes in alternate)
    return ((odd << 32) | (even & 0xFFFFFFFF)).view(I32)


def _even_and_odd(x: Value) -> tuple[Value, Value]:
    """Alternate lanes as int64. From int32 that needs no shuffle, as widening in order would."""
    if x.lanes == 1:
        return x.to(I64), x.to(I64)
    if x.dtype == I32:
        return (x.view(I64) << 32) >> 32, x.view(I64) >> 32
    return x.shuffle(range(0, x.lanes, 2)), x.shuffle(range(1, x.lanes, 2))


def _fixed_point(
    rounding: str | None, x: Value, q: Value, exponent: Value, low: Value, high: Value
) -> Value:
    if rounding == "single":
        whole = _shift_ties_up(x * q, -exponent + 31)
    else:
        high_word = _shift_ties_up(x * q, -exponent.max(0) + 31).min(2**31 - 1).max(-(2**31))
        whole = _shift_ties_away(high_word, -exponent.min(0))
    return whole.max(low).min(high)


def _shift_ties_up(x: Value, bits: Value) -> Value:
    return (x + ((bits.like(1) << bits) >> 1)) >> bits


def _shift_ties_away(x: Value, bits: Value) -> Value:
    negative_tie = (x >> 63) & -bits.min(1)  # -1 for a negative x, unless nothing is shifted out
    return _shift_ties_up(x + negative_tie, bits)


def _dequantize(
    kind: StageKind,
    acc: Value,
    scale: Value,
    row_scale: Value | None = None,
    bias: Value | None = None,
) -> Value:
    real = acc.to(F32) * (scale if row_scale is None else row_scale * scale)
    if bias is not None:
        real += bias
    return ACTIVATIONS[kind.variant](real) if kind.variant else real


def _blend(
    kind: StageKind,
    acc: Value,
    alpha: Value,
    beta: Value,
    offset: Value,
    previous: Value | None = None,
) -> Value:
    real = F32 if acc.dtype == F32 else F64
    total = acc.to(real) * alpha.to(real)
    if previous is not None:
        total += previous.to(real) * beta.to(real)
    total += offset.to(real)
    if acc.dtype == F32:
        return total
    return round_to_integer(total.max(-(2**31)).min(2**31 - 1))


_STAGES: dict[str, Callable[..., Value]] = {
    "requantize": _requantize,
    "dequantize": _dequantize,
    "blend": _blend,
}
