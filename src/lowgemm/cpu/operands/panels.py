"""The layout of a B that was packed ahead of time: each matrix's column sums, then its panels."""

from __future__ import annotations

from typing import NamedTuple

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import CACHE_LINE, Function, Operand, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.model.formats import BOOL, BYTE_SAFE, I7, I8, U8, Format
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range


def round_up[Size: (int, Value)](size: Size, multiple: int) -> Size:
    return (size + (multiple - 1)) // multiple * multiple


def element_format(values: Format) -> Format:
    """The narrowest format of whole bytes that holds such values as they are."""
    return I8 if values in (BOOL, I7, *BYTE_SAFE) or values.is_sub_byte else values


def layout_of(dot: Dot) -> tuple[int, ...]:
    """All about a dot that its panels depend on."""
    return dot.lanes, dot.columns, dot.group, dot.line_sums.itemsize


def offset[Size: (int, Value)](dot: Dot, columns: Size) -> Size:
    """Where the first panel starts."""
    return round_up(round_up(columns, dot.lanes) * dot.line_sums.itemsize, CACHE_LINE)


class Storage(NamedTuple):
    """The dot that panels were laid out for, and the format of their elements.

    Under 8 bits, consecutive groups of K share their bytes, the first in the lowest bits. An
    element is then stored as its distance from the format's least value.
    """

    dot: Dot
    format: Format

    @classmethod
    def of(cls, format: Format) -> Storage:
        return cls(isa.packer(I7 if format.is_sub_byte else format)[1], format)

    @property
    def stacked(self) -> int:
        """How many groups share their bytes."""
        return 8 // self.format.bits if self.format.is_sub_byte else 1

    @property
    def unit(self) -> int:
        """How much of K one stored vector holds."""
        return self.dot.group * self.stacked

    def column_bytes[Size: (int, Value)](self, depth: Size) -> Size:
        return round_up(depth, self.unit) // self.stacked * self.format.itemsize

    def matrix_bytes(self, depth: int, columns: int) -> int:
        body = round_up(columns, self.dot.lanes) * self.column_bytes(depth)
        return round_up(offset(self.dot, columns) + body, CACHE_LINE)

    def decode(self, stored: Value, shift: Operand) -> Value:
        """The elements that lie that many bits up in some bytes."""
        codes = (stored >> shift) & ((1 << self.format.bits) - 1)
        return codes.view(I8) + Range.of_format(self.format).low

    def element(
        self, f: Function, matrix: Value, depth: Value, columns: Value, k: Value, column: Value
    ) -> Value:
        (dot, format), within = self, column % self.dot.columns
        first = column - within
        width = (columns - first).min(dot.columns).round_up(dot.lanes)
        panel = matrix + offset(dot, columns) + first * self.column_bytes(depth)
        index = (k // self.unit * width + within) * dot.group + k % dot.group
        if not format.is_sub_byte:
            return f.load(panel + index * format.itemsize, format)
        shift = k // dot.group % self.stacked * format.bits
        return self.decode(f.load(panel + index, U8), shift.to(U8))


def storage_for(problem: Problem) -> Storage:
    """That of its packed B."""
    return Storage.of(problem.stored or element_format(problem.factors[1]))
