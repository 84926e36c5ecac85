"""Proving, by interval arithmetic, that a result fits its type."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowgemm.api.call import Call
from lowgemm.api.packed import Packed
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.model.numbers import Range
from lowgemm.model.problem import DType, Problem

_ZERO = Range(0, 0)


class Licence(NamedTuple):
    """Every call of a kind is safe up to this K, if the values in these slots are in range."""

    max_depth: int
    guards: dict[Slot, Range]


def checked_type(call: Call) -> DType:
    """The type that the sum must fit."""
    return call.result_type if call.output is None else np.dtype(np.int32)


def _sum_range(a: Range, b: Range, a_zero: Range, b_zero: Range, depth: int) -> Range:
    return a.minus(a_zero).times(b.minus(b_zero)).times(Range(depth, depth))


def bounds(call: Call, scan: bool) -> Range:
    """Holds every element of the true sum. Only with `scan` are the operands' values read."""
    a, b = (Range.of_type(operand.dtype) for operand in (call.a, call.b))
    if scan:
        a = Range.of_values(call.a)
        b = call.b._range if isinstance(call.b, Packed) else Range.of_values(call.b)
    zeros = Range.of_values(call.a_zero), Range.of_values(call.b_zero)
    total = _sum_range(a, b, *zeros, call.a.shape[-1])
    for addend in (call.bias, call.out if call.accumulate else None):
        total = total if addend is None else total.plus(Range.of_values(addend))
    return total


def surely_fits(call: Call, dtype: DType) -> bool:
    return any(Range.of_type(dtype).holds(bounds(call, scan)) for scan in (False, True))


def licence(call: Call, problem: Problem) -> Licence | None:
    """The widest conditions, including this call's K and zero points, that rule out overflow."""
    if call.overflow == "wrap":
        return Licence(2**63 - 1, {})
    a, b = (Range.of_type(dtype) for dtype in problem.factors)
    guards = {}
    if problem.a_zero:
        guards[Slot.A_ZERO] = a.hull(Range.of_values(call.a_zero))
    if problem.b_zero:
        guards[Slot.B_ZERO] = b.hull(Range.of_values(call.b_zero))
    zeros = guards.get(Slot.A_ZERO, _ZERO), guards.get(Slot.B_ZERO, _ZERO)
    addends = [Slot.BIAS] * bool(problem.bias) + [Slot.OUT] * problem.accumulate
    room = Range.of_type(checked_type(call))
    for depth in (max(problem.k, problem.rounded().k), problem.k):
        total = _sum_range(a, b, *zeros, depth)
        if room.holds(total):
            shares = max(len(addends), 1)
            spare = Range(-((total.low - room.low) // shares), (room.high - total.high) // shares)
            return Licence(depth, guards | dict.fromkeys(addends, spare))
    return None


def check(found: Range, call: Call) -> None:
    """Raise unless the true sum, whose extremes are `found`, fits."""
    dtype = checked_type(call)
    room = Range.of_type(dtype)
    if room.holds(found):
        return
    cause = f"the sum reaches {found.high if found.high > room.high else found.low}"
    if call.output is not None:
        raise OverflowError(f"{cause}, but an output stage takes int32; without the stage, {_remedy(found)}")
    raise OverflowError(f"{cause}, which does not fit {dtype}; {_remedy(found)}")


def _remedy(found: Range) -> str:
    for name in ("int16", "int32", "int64", "uint64"):
        if Range.of_type(np.dtype(name)).holds(found):
            return f'pass dtype=np.{name} to hold it, or overflow="wrap"'
    return 'no integer type holds it, but overflow="wrap" gives its low bits'
