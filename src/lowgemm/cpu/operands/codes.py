"""Unpacking rows of codes of 1, 2 or 4 bits into the int8 that they stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Address, Function, Routine, compiler
from lowgemm.cpu.operands.packing import Lines
from lowgemm.model.formats import U8, Array, integer

_AT_ONCE = 1 << 26  # bytes of result in one call, which Ctrl-C cannot interrupt


@dataclass(frozen=True)
class ExpandBytes(Routine):
    """Replaces each byte by its entry in a table, which holds the values of all its codes."""

    codes: int  # in a byte

    def emit(self, f: Function, rows: Lines, table: Address, to: Address) -> None:
        entry = integer(self.codes)
        with f.loop(0, rows.lines) as row:
            first, line = rows.origin + row * rows.line_stride, to + row * rows.depth * self.codes
            for span in f.spans(rows.depth, [8, 1]):
                for i in (span.start + offset for offset in range(span.width)):
                    byte = f.load(first + i * rows.depth_stride, U8).to(i.format)
                    f.store(line + i * self.codes, f.load(table + byte * self.codes, entry))


def expand(data: Array, table: Array) -> Array:
    """A matrix of bytes, by a table of shape (256, codes), into rows `codes` times as long."""
    (rows, length), codes = data.shape, table.shape[1]
    result = np.empty((rows, length * codes), np.int8)
    run = compiler.function(ExpandBytes(isa.best().target, codes))
    step = max(_AT_ONCE // max(length * codes, 1), 1)
    for first in range(0, rows, step):
        part = data[first : first + step]
        lines = (part.ctypes.data, *part.strides, *part.shape)
        run(rows=lines, table=table.ctypes.data, to=result[first:].ctypes.data)
    return result
