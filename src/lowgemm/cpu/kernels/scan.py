"""Finding how many bits an integer array's values need."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import CACHE_LINE, Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I64, POINTER, U64, DType, Value
from lowgemm.model.numbers import Range

# A width counts the bits of the greatest magnitude, and has these flags above them.
BITS = 0x7F
NEGATIVE = 0x80  # some value is
SETTLED = 0x100  # in a scan's result: no other value could change it
_LEAST_BITS = 5  # narrower values all behave alike
_CHUNK = 16 << 10  # bytes between looks at whether the answer is already the widest


def width_of_range(values: Range) -> int:
    bits = max(values.high, ~values.low, 0).bit_length()
    return max(bits, _LEAST_BITS) | NEGATIVE * (values.low < 0)


def range_of_width(width: int) -> Range:
    bound = 1 << (width & BITS)
    return Range(-bound if width & NEGATIVE else 0, bound - 1)


def wider(x: Value, y: Value) -> Value:
    return (x & BITS).max(y & BITS) | ((x | y) & ~BITS)


def _magnitudes(values: Value) -> Value:
    signed = values.dtype.kind == "i"
    return values ^ (values >> 8 * values.dtype.itemsize - 1) if signed else values


def _width(f: Function, magnitudes: Value, signs: Value) -> Value:
    return magnitudes.to(U64).bit_length().max(_LEAST_BITS) | (signs < 0).select(NEGATIVE, 0)


def width_of_value(f: Function, value: Value) -> Value:
    return _width(f, _magnitudes(value), value)


@dataclass(frozen=True)
class Scan(Routine):
    """Returns the width of evenly spaced elements."""

    dtype: DType

    parameters = (POINTER, I64, I64)  # the first element, their number and their stride
    returns = I64

    def emit(self, f: Function, first: Value, count: Value, stride: Value) -> None:
        dtype, lanes = self.dtype, self.target.vector_bytes // self.dtype.itemsize
        magnitudes, signs = (f.variable(f.constant(0, dtype, lanes)) for _ in range(2))
        width = f.variable(_LEAST_BITS)
        # The first chunk ends on a cache line, so that the loads of the others are aligned.
        lead_in = (-first.to(I64) & (CACHE_LINE - 1)) // dtype.itemsize
        start, stop = f.variable(0), f.variable(lead_in + 4 * lanes)
        with f.repeat() as leave_if:
            leave_if(start >= count)
            for contiguous in f.either(stride.eq(dtype.itemsize)):
                step = None if contiguous else stride
                for span in f.spans(stop.min(count) - start, [4 * lanes] * contiguous, lanes):
                    address = first + (start + span.start) * stride
                    values = f.load(address, dtype, span.width, count=span.count, stride=step)
                    for vector in shuffles.split(values, lanes):
                        magnitudes.set(magnitudes | _magnitudes(vector))
                        signs.set(signs | vector)
            start.set(stop)
            stop.set(stop + _CHUNK // dtype.itemsize)
            width.set(
                _width(f, *(shuffles.reduce(x.get(), Value.__or__) for x in (magnitudes, signs)))
            )
            widest = width_of_range(Range.of_type(dtype))
            # Bytes are scanned only in the hope that they have a bit to spare.
            with f.when((width & BITS) >= 7 if dtype.itemsize == 1 else width.eq(widest)):
                f.ret(widest | SETTLED)
        f.ret(width)
