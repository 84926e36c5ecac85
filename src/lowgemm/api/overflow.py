"""Proving, by interval arithmetic, that a result fits its type."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from lowgemm.api.call import Call
from lowgemm.api.packed import Packed
from lowgemm.model.numbers import Range, Ranges
from lowgemm.model.problem import DType


def checked_type(call: Call) -> DType:
    """The type that the sum must fit."""
    return call.result_type if call.output is None else np.dtype(np.int32)


def safe_depth(ranges: Ranges, dtype: DType) -> int:
    """The greatest K at which no sum of such values can leave `dtype`, or else -1."""
    term = Range.times(*ranges.factors())
    room, addends = Range.of_type(dtype), ranges.bias.plus(ranges.out)
    if not room.holds(addends):
        return -1
    upwards = (room.high - addends.high) // term.high if term.high > 0 else sys.maxsize
    downwards = (room.low - addends.low) // term.low if term.low < 0 else sys.maxsize
    return min(upwards, downwards, sys.maxsize)


def _is_transpose(a: Any, b: Any) -> bool:
    return isinstance(b, np.ndarray) and a.T.__array_interface__ == b.__array_interface__


def actual_ranges(call: Call) -> Ranges:
    """Reads every value."""
    b = call.b._range if isinstance(call.b, Packed) else Range.of_values(call.b)
    a = b if call.a.size > 1 << 20 and _is_transpose(call.a, call.b) else Range.of_values(call.a)
    rest = (call.a_zero, call.b_zero, call.bias, call.out if call.accumulate else None)
    return Ranges(a, b, *(Range.of_values(0 if x is None else x) for x in rest))


def check(found: Range, call: Call, possible: Range | None = None) -> None:
    """Raise unless the sums that were `found` fit. `possible` bounds those not looked at."""
    dtype = checked_type(call)
    room = Range.of_type(dtype)
    if room.holds(found):
        return
    cause = f"the sum reaches {found.high if found.high > room.high else found.low}"
    if possible and Range.of_type(np.dtype(np.int64)).holds(possible):
        found = possible
    if call.output is not None:
        raise OverflowError(
            f"{cause}, but an output stage takes int32; without the stage, {_remedy(found)}"
        )
    raise OverflowError(f"{cause}, which does not fit {dtype}; {_remedy(found)}")


def _remedy(found: Range) -> str:
    for name in ("int16", "int32", "int64", "uint64"):
        if Range.of_type(np.dtype(name)).holds(found):
            return f'pass dtype=np.{name} to hold it, or overflow="wrap"'
    return 'no integer type holds it, but overflow="wrap" gives its low bits'
