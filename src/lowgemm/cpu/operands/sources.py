"""Where the rows of A come from. A method asks a source for the routine that packs them."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import Function, Target, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands import quantizing
from lowgemm.cpu.operands.packing import Destination, Lines, Order, Pack, PackLines, PackPanels
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.windows import WindowLines
from lowgemm.model.formats import F32
from lowgemm.model.problem import Problem
from lowgemm.model.weights import HADAMARD


@dataclass(frozen=True)
class StridedRows:
    """The elements of an array, as they are."""

    problem: Problem
    target: Target
    dot: Dot
    in_panels: bool  # whether the tile takes panels of rows, and not lines

    def packer(self, reader: Reader, order: Order) -> Pack:
        pack, dot = (PackPanels, self.dot.for_a) if self.in_panels else (PackLines, self.dot)
        return pack(self.target, dot, reader, order, summing=bool(self.problem.b_zero))

    @property
    def term_bytes(self) -> int:
        """What the packer leaves about each row, for the epilogue."""
        return self.dot.line_sums.itemsize

    def line_length(self, depth: int) -> int:
        """How many elements the packer may write for a row."""
        return round_up(depth, self.dot.elements)

    def scratch_bytes(self, packer: Pack, band_bytes: int) -> int:
        """That the packer needs for itself, to fill a band."""
        is_staged = isinstance(packer, _ByWayOfLines)
        return packer.scratch_bytes(self.problem.k) + band_bytes * is_staged

    def _from_lines(self, to_lines: Pack) -> Pack:
        if not self.in_panels:
            return to_lines
        to_panels = StridedRows.packer(
            self, Reader.plain(to_lines.reader.result), Order.ALONG_LINES
        )
        common = (self.target, self.dot, to_lines.reader, to_lines.order, False)
        return _ByWayOfLines(*common, to_lines, to_panels)


class QuantizedRows(StridedRows):
    """Floats, each row of which is conditioned and quantized on the way. See `quantizing.py`."""

    def packer(self, reader: Reader, order: Order) -> Pack:
        order = order if order is Order.ALONG_LINES else Order.GATHER_ALONG
        source = self.problem.source
        form = source.rotated, source.levels, source.group
        return self._from_lines(
            quantizing.QuantizeRows(self.target, self.dot, reader, order, False, *form)
        )

    @property
    def term_bytes(self) -> int:
        return quantizing.TERMS_BYTES

    def line_length(self, depth: int) -> int:
        padded, group = round_up(depth, HADAMARD), self.problem.source.group
        return padded + (group and padded // group * F32.itemsize)


class WindowRows(StridedRows):
    """The windows of an image. See `windows.py`."""

    def packer(self, reader: Reader, order: Order) -> Pack:
        summing = bool(self.problem.b_zero) and not self.in_panels
        return self._from_lines(
            WindowLines(self.target, self.dot, reader, Order.GATHER_ALONG, summing)
        )

    def line_length(self, depth: int) -> int:
        return depth + self.dot.elements


@dataclass(frozen=True)
class _ByWayOfLines(Pack):
    to_lines: Pack
    to_panels: Pack

    def scratch_bytes[Size: (int, Value)](self, depth: Size) -> Size:
        return self.to_lines.scratch_bytes(depth)

    def copy(self, f: Function, lines: Lines, to: Destination) -> None:
        staged = to.scratch + self.scratch_bytes(lines.depth)
        stride, size = to.stride // self.dot.rows, f.constant(self.reader.result.itemsize)
        f.run(self.to_lines, lines=lines, to=to._replace(address=staged, stride=stride))
        rows = lines._replace(origin=staged, line_stride=stride, depth_stride=size)
        f.run(self.to_panels, lines=rows, to=to)


SOURCES = {"strided": StridedRows, "quantizing": QuantizedRows, "windows": WindowRows}
