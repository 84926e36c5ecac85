"""Turning bytes of two or three values into planes of bits, 32 elements of K to a word.

Element 4g + i of those 32 is bit 8i + g, since that is how eight groups of a panel stack up.

One plane holds operands of 0 and 1 as they are. With two, a row of A has values -1, 0 and 1, and
planes that say "is negative" and "is zero". A column of B has any three consecutive values, and
planes that say "is above the least" and "is above the middle".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowgemm.cpu.codegen import Address, Function, Routine, Value, shuffles
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.unpacking import PanelReader
from lowgemm.model.formats import I8, I32, U8, U32

WORD = 32
WORD_BYTES = HEAD = U32.itemsize


@dataclass(frozen=True)
class RowPlanes(Routine):
    """From contiguous rows, to lines: what their sums start from, and then words by plane."""

    dot: Dot
    reader: Reader
    planes: int
    middle: int  # the value that counts as zero
    b_middle: int  # likewise in B, which makes up for it with the row's sum

    def emit(self, f: Function, rows: Lines, to: Address, stride: Value) -> None:
        dot, width = self.dot, max(self.dot.elements, WORD)
        order = np.arange(width).reshape(-1, 8, 4).swapaxes(1, 2).ravel().tolist()
        with f.loop(0, rows.lines) as row:
            total, line = f.variable(dot.no_line_sums(f)), to + row * stride
            for span in f.spans(rows.depth, [width], tail=width):
                address = rows.origin + row * rows.line_stride + span.start * rows.depth_stride
                x = self.reader.load(f, address, width, span.count) - self.middle
                if span.count is not None:
                    x = (f.constant(range(width), I8) < span.count.to(I8)).select(x, 0)
                for part in shuffles.split(x, dot.elements) if self.b_middle else ():
                    total.set(dot.add_up(f, total, part))
                x = x.shuffle(order)
                first = line + HEAD + span.start // WORD * self.planes * WORD_BYTES
                for plane, flag in enumerate([x.ne(0)] if self.planes == 1 else [x < 0, x.eq(0)]):
                    for word in range(width // WORD):
                        address = first + (word * self.planes + plane) * WORD_BYTES
                        f.store(address, (flag.as_bits() >> word * WORD).to(U32))
            counted = rows.depth.round_up(WORD).to(I32) * (self.planes - 1)  # 1 for each element
            f.store(line, shuffles.reduce(total.get(), Value.__add__) * self.b_middle - counted)


@dataclass(frozen=True)
class PanelPlanes(Routine):
    """From one panel of bytes, or of fewer bits, to one that is laid out [word][plane][column]."""

    reader: PanelReader
    planes: int
    least: int

    def emit(self, f: Function, panel: Address, vectors: Value, depth: Value, to: Address) -> None:
        dot, unit = self.reader.dot, self.reader.storage.unit
        last = (depth - 1) // unit * unit  # A is zero past K, so any unit will do out there
        with f.loop(0, depth, WORD) as k, f.loop(0, vectors) as v:
            starts = ((k + offset).min(last) for offset in range(0, WORD, unit))
            groups = [x for start in starts for x in self.reader.load(f, panel, vectors, start, v)]
            for plane in range(self.planes):
                bits = f.constant(0, U8, dot.elements)
                for g, values in enumerate(groups):
                    bits = (values > self.least + plane).select(bits | 1 << g, bits)
                f.store(to + ((k // WORD * self.planes + plane) * vectors + v) * bits.nbytes, bits)
