"""Each operation of `model/epilogue.py` as vector code. `reference.py` defines the results."""

from __future__ import annotations

import functools
from collections.abc import Callable

from lowgemm.cpu.codegen import Ref, Value
from lowgemm.cpu.epilogue import terms
from lowgemm.cpu.epilogue.activations import ACTIVATIONS
from lowgemm.cpu.epilogue.check import check
from lowgemm.cpu.epilogue.site import Site
from lowgemm.cpu.epilogue.to_bytes import to_bytes
from lowgemm.cpu.epilogue.top import candidate, top
from lowgemm.cpu.operands.quantizing import TERMS_BYTES, RowTerms
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import F32, F64, I32, I64, Format, integer
from lowgemm.model.geometry import Slot

_I128 = integer(16, signed=True)
_JUST_UNDER_HALF = 0.5 - 2**-54  # adding 0.5 itself would round 0.49999999999999994 up


def _product(at: Site, x: Value, operation: Operation) -> Value:
    return functools.reduce(Value.__mul__, at.operands(operation, like=x))


def _clamp(at: Site, x: Value, operation: Operation) -> Value:
    low, high = at.operands(operation)
    return x.max(low).min(high)


def _round_away(at: Site, x: Value, operation: Operation) -> Value:
    return (x + x.like(_JUST_UNDER_HALF).intrinsic("copysign", x)).to(operation.option)


def _fixed_point(at: Site, x: Value, operation: Operation) -> Value:
    def scaled(x: Value, q: Value, exponent: Value, low: Value, high: Value) -> Value:
        if operation.option == "single":
            whole = _shift_ties_up(x * q, -exponent + 31)
        else:  # saturating the high word, as the originals do, cannot change a clamped result
            high_word = _shift_ties_up(x * q, -exponent.max(0) + 31)
            whole = _shift_ties_away(high_word, -exponent.min(0))
        return whole.max(low).min(high)

    values = (x, *at.operands(operation))
    if x.format == I64:
        return scaled(*(each.to(_I128).splat(x.lanes) for each in values)).to(I32)
    even, odd = (scaled(*lanes) for lanes in zip(*map(_even_and_odd, values), strict=True))
    return ((odd << 32) | (even & 0xFFFFFFFF)).view(I32)


def _even_and_odd(x: Value) -> tuple[Value, Value]:
    """Alternate lanes as int64. From int32 that needs no shuffle, as widening in order would."""
    if x.lanes == 1:
        return x.to(I64), x.to(I64)
    if x.format == I32:
        return (x.view(I64) << 32) >> 32, x.view(I64) >> 32
    return x.shuffle(range(0, x.lanes, 2)), x.shuffle(range(1, x.lanes, 2))


def _shift_ties_up(x: Value, bits: Value) -> Value:
    return (x + ((bits.like(1) << bits) >> 1)) >> bits


def _shift_ties_away(x: Value, bits: Value) -> Value:
    negative_tie = (x >> x.format.bits - 1) & -bits.min(1)  # -1 if x < 0 and any bit goes
    return _shift_ties_up(x + negative_tie, bits)


def _restore(at: Site, x: Value, operation: Operation) -> Value:
    """x * (the row's scale * scale) + centred * (row @ mean), plus the bias if there is one."""

    def real(format: Format, row_scale: Value, shift: Value) -> Value:
        scale, centred, *bias = at.operands(operation, like=shift)
        return sum(bias, x.to(format) * (row_scale * scale) + shift * centred).to(F32)

    row = Ref(at.f, at.patch.row_terms + at.row * TERMS_BYTES, RowTerms)
    usual = real(F32, row.scale, row.shift)
    if not at.careful:
        return usual
    extreme = real(F64, row.scale.to(F64) / row.gain, row.wide_shift)
    chosen: Value = row.extreme.ne(0).select(extreme, usual)
    return chosen


def _distance(at: Site, x: Value, operation: Operation) -> Value:
    negated = x + x - Value.__add__(*at.operands(operation))
    return negated.min(0) if x.format.is_float else negated  # rounding can pass zero


def _jaccard(at: Site, x: Value, operation: Operation) -> Value:
    ones = Value.__add__(*at.operands(operation, like=x))
    return (ones - x) / (ones + x).max(1)


def _formula(at: Site, x: Value, operation: Operation) -> Value:
    values: list[Value] = []
    for term in operation.option:
        if term.name == "given":
            values.append(x)
        elif term.name == "read":
            values.append(terms.from_memory(at.f, at.read(term.option)))
        else:
            values.append(terms.compute(at.f, term, [values[i] for i in term.args]))
    return values[-1].splat(x.lanes)


def _store(at: Site, x: Value, operation: Operation) -> Value:
    at.cursors[Slot.OUT].store(at.span, at.row, x)
    return x


OPERATIONS: dict[str, Callable[[Site, Value, Operation], Value]] = {
    "add": lambda at, x, operation: x + _product(at, x, operation),
    "multiply": lambda at, x, operation: x * _product(at, x, operation),
    "convert": lambda at, x, operation: x.to(operation.option),
    "clamp": _clamp,
    "round_even": lambda at, x, operation: x.nearest_integer(*at.operands(operation)),
    "to_bytes": to_bytes,
    "round_away": _round_away,
    "saturate": lambda at, x, _: x.max(-(2**31)).min(2**31 - 1).nearest_integer(),
    "fixed_point": _fixed_point,
    "activation": lambda at, x, operation: ACTIVATIONS[operation.option](at.f, x),
    "formula": _formula,
    "restore": _restore,
    "distance": _distance,
    "negate": lambda at, x, _: x.like(0) - x,  # with no negative zero
    "jaccard": _jaccard,
    "candidate": candidate,
    "check": check,
    "top": top,
    "store": _store,
}
