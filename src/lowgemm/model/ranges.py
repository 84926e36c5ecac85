"""Intervals of integers, by which kernels are chosen and sums are proved to fit."""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from lowgemm.model.formats import I8, I16, I32, I64, U8, Array, Encoding, Format

_AT_ONCE = 1 << 24  # elements in one NumPy call, which Ctrl-C cannot interrupt


class Range(NamedTuple):
    """Inclusive bounds, in Python's unbounded integers."""

    low: int
    high: int

    @classmethod
    def of_format(cls, format: Format) -> Range:
        if format.encoding is Encoding.BOOL:
            return cls(0, 1)
        bound = 1 << (format.bits - format.is_signed)
        return cls(-bound * format.is_signed, bound - 1)

    @classmethod
    def of_values(cls, values: npt.ArrayLike) -> Range:
        array = distinct(np.asarray(values))
        if array.size <= _AT_ONCE:
            array = array.astype(np.int8) if array.dtype.kind == "V" else array  # `ml_dtypes`
            return cls(int(array.min()), int(array.max())) if array.size else cls(0, 0)
        axis = max(range(array.ndim), key=lambda x: abs(array.strides[x]) * (array.shape[x] > 1))
        return cls.hull(*map(cls.of_values, np.array_split(array, 2, axis)))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def fits(self, format: Format) -> bool:
        return Range.of_format(format).holds(self)

    def holds(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high

    def hull(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    def plus(self, other: Range) -> Range:
        return Range(self.low + other.low, self.high + other.high)

    def minus(self, other: Range) -> Range:
        return Range(self.low - other.high, self.high - other.low)

    def times(self, other: Range) -> Range:
        corners = [x * y for x in self for y in other]
        return Range(min(corners), max(corners))

    def coarse(self) -> Range:
        """Widened to whole bits, so that one launch serves many values. Under 5, all act alike."""
        bound = 1 << max(max(self.high, ~self.low, 0).bit_length(), 5)
        return Range(-bound * (self.low < 0), bound - 1)


SEVEN_BITS = Range(-64, 63)


class Ranges(NamedTuple):
    """Of all that goes into a sum, by `Slot`. `out` is zero unless the sum is added to it."""

    a: Range
    b: Range
    out: Range
    a_zero: Range
    b_zero: Range
    bias: Range

    def factors(self) -> tuple[Range, Range]:
        """Of a and b, less their zero points."""
        return self.a.minus(self.a_zero), self.b.minus(self.b_zero)

    def sums(self, depth: int) -> Range:
        """At any K up to `depth`."""
        return Range.times(*self.factors()).times(Range(0, depth)).plus(self.bias).plus(self.out)

    def safe_depth(self, format: Format) -> int:
        """The greatest K at which no sum can leave `format`, or else -1."""
        term, room, addends = Range.times(*self.factors()), Range.of_format(format), self.sums(0)
        if not room.holds(addends):
            return -1
        upwards = (room.high - addends.high) // term.high if term.high > 0 else sys.maxsize
        downwards = (room.low - addends.low) // term.low if term.low < 0 else sys.maxsize
        return min(upwards, downwards, sys.maxsize)

    def shifted(self, a_bits: int, b_bits: int) -> Ranges:
        """With that many low bits dropped from each operand and its zero point."""
        pairs = zip(self, (a_bits, b_bits, 0, a_bits, b_bits, 0), strict=True)
        return Ranges(*(Range(x.low >> bits, x.high >> bits) for x, bits in pairs))


def factor_format(
    stored: Format, values: Range, kept: int = 8, prefer_unsigned: bool = False
) -> Format:
    """The narrowest to multiply an operand in, when `kept` low bytes of the sum matter."""
    if stored.bits == 8:
        return stored
    # x86 multiplies unsigned bytes of A by signed bytes of B.
    options = (*((U8, I8) if prefer_unsigned else (I8, U8)), I16, I32, I64)
    return next(x for x in options if values.fits(x) or x.itemsize >= kept)


def distinct(array: Array) -> Array:
    """The array with each broadcast axis cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
