"""Conditioning and quantizing rows of the input, each from its own values alone.

The vectors here have the same lanes on every CPU and nothing inexact is fused, so the result
does not depend on the CPU. `reference.quantize_rows` defines it.
"""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import Structure, c_double, c_float, c_int64, sizeof
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.codegen import Function, Ref, Span, Value, shuffles
from lowgemm.cpu.codegen.rounding import rounded
from lowgemm.cpu.operands.packing import Destination, Lines, Pack
from lowgemm.cpu.operands.panels import round_up
from lowgemm.model.formats import F32, F64, I32
from lowgemm.model.weights import HADAMARD, LEAST_ROW_RANGE, MOST_STRETCH, SAFE_TERM

LANES = 16
_INFINITY = 0x7F800000
_GREATEST = 2.0**127
_MIDDLE = 2.0**60  # a row is scaled to lie between this and its inverse, far from float32's ends


class RowTerms(Structure):
    """What finishing a row needs: its scale, which is NaN if it is not finite, and x @ mean.

    A row is `extreme` if float32 might overflow or run out of digits on it. It is then multiplied
    by `gain` before it is quantized, and finished in float64, with `wide_shift`.
    """

    _fields_ = (
        ("scale", c_float),
        ("shift", c_float),
        ("extreme", c_int64),
        ("gain", c_double),
        ("wide_shift", c_double),
    )


TERMS_BYTES = sizeof(RowTerms)


def any_extreme(f: Function, terms: Value, rows: Value) -> Value:
    found = f.variable(0)
    with f.loop(0, rows) as row:
        found.set(found | Ref(f, terms + row * TERMS_BYTES, RowTerms).extreme)
    return found.ne(0)


class _Row(NamedTuple):
    first: Value
    stride: Value | None
    depth: Value


@dataclass(frozen=True)
class QuantizeRows(Pack):
    """Into lines that are padded to whole blocks. `Source` says what it reads."""

    rotated: bool  # and centred
    levels: int
    group: int  # if not 0, a line's codes are followed by a float32 factor for each that many

    def scratch_bytes[Size: (int, Value)](self, depth: Size) -> Size:
        """Two rows that take turns, and the balance times an extreme row's gain."""
        return round_up(depth, HADAMARD) * (3 * F32.itemsize)

    def _load(self, f: Function, x: _Row, span: Span) -> Value:
        stored = self.reader.stored
        address = x.first + span.start * (stored.itemsize if x.stride is None else x.stride)
        values = f.load(address, stored, span.width, count=span.count, stride=x.stride)
        return f.convert(values, F32)

    def copy(self, f: Function, lines: Lines, destination: Destination) -> None:
        (x, down, across, rows, depth), result = lines, self.reader.result
        to, stride, terms, _, balance, conditioned = destination
        padded, row_bytes = depth.round_up(HADAMARD), depth.round_up(HADAMARD) * F32.itemsize
        mean, gained = balance + row_bytes, conditioned + row_bytes * 2
        safe_scale = f.load(mean + row_bytes, F32)
        # Two rows take turns, so that one's work hides the latency of the other's reductions.
        with f.loop(0, rows + 1) as row:
            with f.when(row < rows):
                source = _Row(x + row * down, across if self.order.gathers else None, depth)
                own, factors = Ref(f, terms + row * TERMS_BYTES, RowTerms), f.variable(balance)
                own.extreme = f.constant(0)
                with f.repeat() as leave_if:  # an extreme row goes round twice
                    to_floats = conditioned + (row & 1) * row_bytes
                    largest = self._condition(f, source, factors.get(), mean, to_floats, own)
                    not_tiny = (largest >= LEAST_ROW_RANGE) | largest.eq(0)
                    not_huge = (own.scale <= safe_scale) & (abs(own.shift) <= SAFE_TERM)
                    leave_if((not_tiny & not_huge) | own.extreme.ne(0))
                    self._choose_gain(f, source, balance, mean, gained, own)
                    factors.set(gained)
            with f.when(row > 0):
                last = row - 1
                inverse = f.constant(1, F32) / Ref(f, terms + last * TERMS_BYTES, RowTerms).scale
                with f.loop(0, padded, HADAMARD) as k:
                    floats = conditioned + (last & 1) * row_bytes
                    real = f.load(floats + k * F32.itemsize, F32, HADAMARD)
                    steps, line = real * inverse, to + last * stride
                    if self.group:
                        factors_at = padded * result.itemsize + k // self.group * F32.itemsize
                        steps = self._stretch_groups(f, steps, line + factors_at)
                    parts = shuffles.split(steps, min(HADAMARD, self.target.vector_bytes))
                    whole = [rounded(f, x, result, self.reader.offset) for x in parts]
                    f.store(line + k * result.itemsize, shuffles.concat(whole))

    def _stretch_groups(self, f: Function, steps: Value, factors: Value) -> Value:
        """Each group is stretched to fill the codes, by a whole number: what was exact stays so."""
        groups = shuffles.split(steps, self.group)
        for number, group in enumerate(groups):
            largest = shuffles.reduce(abs(group).view(I32), Value.max).view(F32)
            room = largest.like(self.levels) / largest.max(self.levels / MOST_STRETCH)
            stretch = (room - 0.5).nearest_integer().max(1).to(F32)
            f.store(factors + number * F32.itemsize, stretch.like(1) / stretch)
            groups[number] = group * stretch
        return shuffles.concat(groups)

    def _choose_gain(
        self, f: Function, x: _Row, balance: Value, mean: Value, gained: Value, terms: Ref
    ) -> None:
        """Measure an extreme row in float64, and store the balance times its gain at `gained`."""
        largest, shift = (f.variable(f.constant(first, F64, LANES)) for first in (1e-300, 0))
        for span in f.spans(x.depth, [], tail=LANES):
            values = self._load(f, x, span).to(F64)
            factors, means = (
                f.load(vector + span.start * F32.itemsize, F32, LANES).to(F64)
                for vector in (balance, mean)
            )
            largest.set(largest.max(abs(values * factors)))
            shift.set(shift + values * means)
        size = shuffles.reduce(largest.get(), Value.max)
        terms.extreme, terms.gain = 1, size.max(1 / _MIDDLE).min(_MIDDLE) / size
        terms.wide_shift = shuffles.reduce(shift.get(), Value.__add__)
        with f.loop(0, x.depth.round_up(HADAMARD) * F32.itemsize, LANES * F32.itemsize) as offset:
            factors = f.load(balance + offset, F32, LANES).to(F64) * terms.gain
            # Only a factor that meets a zero in the row can pass these bounds.
            f.store(gained + offset, factors.max(-_GREATEST).min(_GREATEST).to(F32))

    def _condition(
        self, f: Function, x: _Row, balance: Value, mean: Value, to: Value, terms: Ref
    ) -> Value:
        """Returns the conditioned row's greatest magnitude."""
        # Compared as integers, a NaN is greater than any number.
        largest, shift = (f.variable(f.constant(0, format, LANES)) for format in (I32, F32))
        for span in blocks(f, x.depth):
            offset = span.start * F32.itemsize
            values = self._load(f, x, span)
            block = values * f.load(balance + offset, F32, span.width)
            if self.rotated:
                products = values * f.load(mean + offset, F32, span.width)
                shift.set(shift + shuffles.reduce(products, Value.__add__, LANES))
                block = rotated(f, block, span)
            padding = [block.like(0)] * (HADAMARD // span.width - 1)
            f.store(to + offset, shuffles.concat([block, *padding]))
            largest.set(largest.max(shuffles.reduce(abs(block).view(I32), Value.max, LANES)))
        bits = shuffles.reduce(largest.get(), Value.max)
        scale = bits.view(F32).max(LEAST_ROW_RANGE) / self.levels
        terms.scale = (bits < _INFINITY).select(scale, float("nan"))
        terms.shift = shuffles.reduce(shift.get(), Value.__add__)
        return bits.view(F32)


def blocks(f: Function, depth: Value) -> Iterator[Span]:
    """A short last block is only as wide as it needs to be."""
    yield from f.spans(depth, [HADAMARD])
    rest = depth % HADAMARD
    for vectors in f.switch(rest.ceil_div(LANES).min(3), (1, 2, 3)):
        yield Span(depth - rest, LANES << (vectors - 1), rest)


def rotated(f: Function, block: Value, span: Span) -> Value:
    lanes = range(span.width)
    widest = span.width if span.count is None else min(span.width, HADAMARD // 2)
    for distance in (1 << bit for bit in range(widest.bit_length() - 1)):
        # x0 x1 -> x0 + x1, x0 - x1
        if distance < LANES:  # multiplying by 1 or -1 is exact, so fusing changes nothing
            signs = f.constant([-1.0 if lane & distance else 1.0 for lane in lanes], F32)
            mixed = block.intrinsic("fmuladd", signs, block.shuffle([x ^ distance for x in lanes]))
        else:
            parts = shuffles.split(block, distance)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            mixed = shuffles.concat([z for x, y in pairs for z in (x + y, x - y)])
        if span.count is not None:  # smaller blocks come last, and stop at their own size
            reach = (span.count & -2 * distance).to(I32)
            mixed = (f.constant(lanes, I32) < reach).select(mixed, block)
        block = mixed
    return block
