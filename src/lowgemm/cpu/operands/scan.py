"""Finding how many bits an integer array's values need."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Value, shuffles
from lowgemm.model.formats import I64, U8, U64, Format
from lowgemm.model.ranges import Range

# A width counts the bits of the greatest magnitude, and has these flags above them.
BITS = 0x7F
NEGATIVE = 0x80  # some value is
SETTLED = 0x100  # in a scan's result: no other value could change it
LEAST_BITS = 5  # as in `Range.coarse`
_FEW = 2  # for bytes of up to this magnitude, a width is that magnitude, which is also its bits
_CHUNK = 16 << 10  # bytes between looks at whether the answer is already the widest


def as_scanned(values: Range, format: Format) -> Range:
    """What a scan reports for them. Bytes are scanned only in the hope of a bit to spare."""
    coarse = values.coarse()
    if format.bits <= 8 and values.magnitude <= _FEW:
        most = max(values.magnitude, 1)
        return Range(-most * (values.low < 0), most)
    return Range.of_format(format) if format.bits == 8 and coarse.high >= 127 else coarse


def width_of(values: Range | None) -> int:
    """Of a range that a scan reports, or 0 for none."""
    return values.high.bit_length() | NEGATIVE * (values.low < 0) if values else 0


def wider(x: Value, y: Value) -> Value:
    return (x & BITS).max(y & BITS) | ((x | y) & ~BITS)


def _magnitudes(values: Value) -> Value:
    signed = values.format.is_signed
    return values ^ (values >> values.format.bits - 1) if signed else values


def _width(magnitudes: Value, signs: Value) -> Value:
    return magnitudes.to(U64).bit_length().max(LEAST_BITS) | (signs < 0).select(NEGATIVE, 0)


def width_of_value(value: Value) -> Value:
    return _width(_magnitudes(value), value)


@dataclass(frozen=True)
class Scan(Routine):
    """Returns the width of evenly spaced elements."""

    format: Format

    returns = I64

    def emit(self, f: Function, first: Address, count: Value, stride: Value) -> None:
        format, lanes = self.format, self.target.vector_bytes // self.format.itemsize
        magnitudes, signs = (f.variable(f.constant(0, format, lanes)) for _ in range(2))
        width, peaks = f.variable(1), f.variable(f.constant(0, U8, self.target.vector_bytes))
        # The first chunk ends on a cache line, so that the loads of the others are aligned.
        lead_in = (-first.to(I64) & (CACHE_LINE - 1)) // format.itemsize
        start, stop = f.variable(0), f.variable(lead_in + 4 * lanes)
        with f.repeat() as leave_if:
            leave_if(start >= count)
            for contiguous in f.either(stride.eq(format.itemsize)):
                step = None if contiguous else stride
                for span in f.spans(stop.min(count) - start, [4 * lanes] * contiguous, lanes):
                    address = first + (start + span.start) * stride
                    values = f.load(address, format, span.width, count=span.count, stride=step)
                    for vector in shuffles.split(values, lanes):
                        magnitudes.set(magnitudes | _magnitudes(vector))
                        signs.set(signs | vector)
                        if format.itemsize == 1:
                            peaks.set(
                                peaks.max((abs(vector) if format.is_signed else vector).view(U8))
                            )
            start.set(stop)
            stop.set(stop + _CHUNK // format.itemsize)
            ored = (shuffles.reduce(x.get(), Value.__or__) for x in (magnitudes, signs))
            width.set(_width(*ored))
            if format.itemsize == 1:
                peak = shuffles.reduce(peaks.get(), Value.max).to(I64)
                width.set((peak <= _FEW).select(width & NEGATIVE | peak.max(1), width))
            widest = width_of(Range.of_format(format))
            with f.when((width & BITS) >= 7 if format.itemsize == 1 else width.eq(widest)):
                f.ret(widest | SETTLED)
        f.ret(width)
