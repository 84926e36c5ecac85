"""Where the rows of A come from. A method asks a source for the routine that packs them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lowgemm.cpu.codegen import Function, Target
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands import quantizing
from lowgemm.cpu.operands.packing import Destination, Lines, Order, Pack, PackLines, PackPanels
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.problem import Problem
from lowgemm.model.weights import HADAMARD


@dataclass(frozen=True)
class StridedRows:
    """The elements of an array, as they are."""

    problem: Problem
    target: Target
    dot: Dot
    in_panels: bool  # whether the tile takes panels of rows, and not lines

    is_memory: ClassVar[bool] = True  # whether any part of a row can be read on its own, in place

    def packer(self, reader: Reader, order: Order) -> Pack:
        pack, dot = (PackPanels, self.dot.for_a) if self.in_panels else (PackLines, self.dot)
        return pack(self.target, dot, reader, order, summing=bool(self.problem.b_zero))

    @property
    def term_bytes(self) -> int:
        """What the packer leaves about each row, for the epilogue."""
        return self.dot.line_sums.itemsize

    @property
    def line_length(self) -> int:
        """How many elements the packer writes for a whole row."""
        return round_up(self.problem.k, self.dot.elements)

    def scratch_bytes(self, band_bytes: int) -> int:
        """That the packer needs for itself, to fill a band."""
        return 0


class QuantizedRows(StridedRows):
    """Floats, each row of which is conditioned and quantized on the way. See `quantizing.py`."""

    is_memory = False

    def packer(self, reader: Reader, order: Order) -> Pack:
        order = order if order is Order.ALONG_LINES else Order.GATHER_ALONG
        rotated = self.problem.source.rotated
        to_lines = quantizing.QuantizeRows(self.target, self.dot, reader, order, False, rotated)
        if not self.in_panels:
            return to_lines
        to_panels = super().packer(Reader.plain(reader.result), Order.ALONG_LINES)
        return _ByWayOfLines(self.target, self.dot, reader, order, False, to_lines, to_panels)

    @property
    def term_bytes(self) -> int:
        return quantizing.TERMS_BYTES

    @property
    def line_length(self) -> int:
        return round_up(self.problem.k, HADAMARD)

    def scratch_bytes(self, band_bytes: int) -> int:
        return quantizing.scratch_bytes(self.problem.k) + band_bytes * self.in_panels


@dataclass(frozen=True)
class _ByWayOfLines(Pack):
    to_lines: Pack
    to_panels: Pack

    def copy(self, f: Function, lines: Lines, to: Destination) -> None:
        staged = to.scratch + quantizing.scratch_bytes(lines.depth)
        stride, size = to.stride // self.dot.rows, f.constant(self.reader.result.itemsize)
        f.run(self.to_lines, lines=lines, to=to._replace(address=staged, stride=stride))
        rows = lines._replace(origin=staged, line_stride=stride, depth_stride=size)
        f.run(self.to_panels, lines=rows, to=to)


SOURCES = {"strided": StridedRows, "quantizing": QuantizedRows}
