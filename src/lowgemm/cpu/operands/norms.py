"""The squared norm of each row of an 8-bit matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Address, Function, Routine, Value, compiler, shuffles
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model import formats
from lowgemm.model.formats import I16, I32, I64, Array, Format

_RUN = 1 << 15  # 255 * 255 times this fits int32


@dataclass(frozen=True)
class SquaredNorms(Routine):
    format: Format
    contiguous: bool

    def emit(self, f: Function, matrix: Lines, to: Address) -> None:
        """Writes an int64 for each line."""
        first, down, across, rows, depth = matrix
        reader, lanes = Reader(self.format, self.format, I16), self.target.vector_bytes // 2
        with f.loop(0, rows) as row:
            total = f.variable(0)
            with f.loop(0, depth, _RUN) as start:
                acc = f.variable(f.constant(0, I32, lanes // 2))
                for span in f.spans((depth - start).min(_RUN), [lanes], tail=lanes):
                    address = first + row * down + (start + span.start) * across
                    stride = None if self.contiguous else across
                    x = reader.load(f, address, lanes, span.count, stride).to(I32)
                    squares = x * x
                    even, odd = (squares.shuffle(range(i, lanes, 2)) for i in (0, 1))
                    acc.set(acc + (even + odd))
                total.set(total + shuffles.reduce(acc.get(), Value.__add__).to(I64))
            f.store(to + row * I64.itemsize, total.get())


def squared_norms(matrix: Array) -> Array:
    norms, lines = np.empty(len(matrix), np.int64), (matrix.ctypes.data, *matrix.strides)
    routine = SquaredNorms(isa.best().target, formats.of(matrix), matrix.strides[1] == 1)
    compiler.function(routine)(matrix=(*lines, *matrix.shape), to=norms.ctypes.data)
    return norms
