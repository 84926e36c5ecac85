"""The squared norm of each row of an 8-bit matrix."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import Address, Function, Routine, Value, shuffles
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import I16, I32, I64, Format

_RUN = 1 << 15  # 255 * 255 times this fits int32


@dataclass(frozen=True)
class SquaredNorms(Routine):
    format: Format
    result: Format  # into which they wrap
    contiguous: bool

    def emit(self, f: Function, matrix: Lines, to: Address) -> None:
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
            f.store(to + row * self.result.itemsize, total.to(self.result))
