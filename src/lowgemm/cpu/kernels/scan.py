"""Finding how many bits an integer array's values need."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import FLAG, I64, POINTER, U64, DType, Value
from lowgemm.model.numbers import Range

NEGATIVE = 0x80  # in a width: set if any value is; the other bits count those of the magnitude
_LEAST_BITS = 5  # narrower values all behave alike
_CHUNK = 2048  # elements between looks at whether the answer is already the widest


def width_of_range(values: Range) -> int:
    bits = max(values.high, ~values.low, 0).bit_length()
    return max(bits, _LEAST_BITS) | NEGATIVE * (values.low < 0)


def range_of_width(width: int) -> Range:
    bound = 1 << (width & ~NEGATIVE)
    return Range(-bound if width & NEGATIVE else 0, bound - 1)


def wider(x: Value, y: Value) -> Value:
    return (x & ~NEGATIVE).max(y & ~NEGATIVE) | ((x | y) & NEGATIVE)


def _magnitudes(values: Value) -> Value:
    signed = values.dtype.kind == "i"
    return values ^ (values >> 8 * values.dtype.itemsize - 1) if signed else values


def _width(f: Function, magnitudes: Value, signs: Value) -> Value:
    unknown_at_zero = f.constant(0, FLAG)
    zeros = f.call("llvm.ctlz.i64", I64, magnitudes.to(U64), unknown_at_zero)
    return (-zeros + 64).max(_LEAST_BITS) | (signs < 0).select(NEGATIVE, 0)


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
        with f.loop(0, count, _CHUNK) as start:
            for contiguous in f.either(stride.eq(dtype.itemsize)):
                for span in f.spans((count - start).min(_CHUNK), [4 * lanes] * contiguous, lanes):
                    address, step = (
                        first + (start + span.start) * stride,
                        None if contiguous else stride,
                    )
                    values = f.load(address, dtype, span.width, count=span.count, stride=step)
                    for vector in shuffles.split(values, lanes):
                        magnitudes.set(magnitudes | _magnitudes(vector))
                        signs.set(signs | vector)
            width.set(
                _width(f, *(shuffles.reduce(x.get(), Value.__or__) for x in (magnitudes, signs)))
            )
            widest = width_of_range(Range.of_type(dtype))
            # Bytes are scanned only in the hope that they have a bit to spare.
            with f.when((width & ~NEGATIVE) >= 7 if dtype.itemsize == 1 else width.eq(widest)):
                f.ret(widest)
        f.ret(width)
