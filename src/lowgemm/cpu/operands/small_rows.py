"""Making quantized rows so small that their products with any bytes add up in int16.

`model/small_sums.py` asks that of a layer's weights, and gets it by rounding them more coarsely.
Here no value changes. A rotated row is close to normally distributed, so only a few in a hundred of
its pairs of values are too large. Those are *set aside* in a list, and multiplied on their own.

A row is cut into thirds, and the quads at the same place in each third share their int16 sums. A
line then holds the thirds, a start for each of those sums, and a `Listed`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from ctypes import Structure, c_int16, c_int32, c_int64, sizeof
from dataclasses import dataclass

from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Span, Value, shuffles
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.packing import Lines
from lowgemm.model.formats import I8, I16, I32, U8
from lowgemm.model.small_sums import MOST_ALIKE, STEP, SUMMED_STEPS

MIDDLE = 128  # what is added to a weight to make it unsigned
_MOST_MAGNITUDES = (2**15 - 1) // 128  # whose products with -128..127 fit int16


class Pair(Structure):
    """Two neighbouring values that were set aside."""

    _fields_ = (("values", c_int16 * 2), ("k", c_int32))


class Listed(Structure):
    """The addresses between which a row's pairs lie."""

    _fields_ = (("first", c_int64), ("end", c_int64))


def third[Size: (int, Value)](depth: Size) -> Size:
    return (depth + (SUMMED_STEPS * STEP - 1)) // (SUMMED_STEPS * STEP) * STEP


def listed_offset[Size: (int, Value)](depth: Size) -> Size:
    return third(depth) * (SUMMED_STEPS + 1)


def list_bytes[Size: (int, Value)](rows: Size, depth: Size) -> Size:
    """If every pair were set aside."""
    return rows * ((depth + 1) // 2) * sizeof(Pair)


def pairs_of(f: Function, rows: Lines, row: Value) -> Iterator[Ref]:
    """A loop over those that a row has set aside."""
    listed = Ref(f, rows.origin + row * rows.line_stride + listed_offset(rows.depth), Listed)
    with f.loop(listed.first, listed.end, sizeof(Pair)) as address:
        yield Ref(f, address.to(POINTER), Pair)


@dataclass(frozen=True)
class SetAside(Routine):
    """Zeroes the pairs that are too large, where they lie, and lists them."""

    dot: Dot

    def emit(self, f: Function, rows: Lines, pairs: Address) -> None:
        length, end = third(rows.depth), f.variable(pairs)
        with f.loop(0, rows.lines) as row:
            line = rows.origin + row * rows.line_stride
            f.store(line + rows.depth, f.constant(0, I32, SUMMED_STEPS))  # up to the last quad
            listed = Ref(f, line + listed_offset(rows.depth), Listed)
            listed.first = end.get()
            for quads in f.spans(length // STEP, [self.dot.lanes], tail=self.dot.lanes):
                places = [line + quads.start * STEP + length * i for i in range(SUMMED_STEPS + 1)]
                kept, refused = self._sort(f, places[:-1], quads)
                with f.each_lane(shuffles.concat([*refused, refused[0].like(0)]), None) as lane:
                    part, within = lane // refused[0].lanes, lane % refused[0].lanes
                    k, pair = (
                        part * length + quads.start * STEP + within * 2,
                        Ref(f, end.get(), Pair),
                    )
                    f.store(pair.values.address, f.load(line + k, I8, 2).to(I16))
                    pair.k = k
                    end.set(end + sizeof(Pair))
                excess = (self.dot.narrow_step(f, x.view(U8).like(MIDDLE), x) for x in kept)
                starts = -functools.reduce(Value.__add__, excess)
                for place, vector in zip(places, [*kept, starts], strict=True):
                    f.store(place, vector.view(I32), count=quads.count)
            listed.end = end.get()

    def _sort(
        self, f: Function, places: list[Value], quads: Span
    ) -> tuple[list[Value], list[Value]]:
        """For each third: the values that stay, and a flag for each pair that does not."""
        dot, kept, refused = self.dot, [], []
        ones, total = f.constant(1, I8, dot.elements), f.constant(0, I16, 2 * dot.lanes)
        for place in places:
            values = f.load(place, I32, dot.lanes, count=quads.count).view(I8)
            grown = total + dot.narrow_step(f, abs(values).view(U8), ones)
            saturates = abs(dot.narrow_step(f, ones.view(U8), values)) > MOST_ALIKE
            refused.append(saturates | (grown > _MOST_MAGNITUDES))
            kept.append(refused[-1].select(0, values.view(I16)).view(I8))
            total = refused[-1].select(total, grown)
        return kept, refused
