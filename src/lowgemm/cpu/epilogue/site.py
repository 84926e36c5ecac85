"""What an operation of the epilogue can reach: one span of columns in one row of a patch."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowgemm.cpu.codegen import Address, Function, Ref, Span, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.model.epilogue import Operation
from lowgemm.model.geometry import Layout, Step


class Patch(NamedTuple):
    """A rectangle of a block, with the addresses of its first sums."""

    row: Value
    rows: Value
    column: Value
    columns: Value
    sums: Address
    sums_stride: Value
    row_terms: Address  # what the source left about each row: by default, its sum
    column_sums: Address

    def part(self, dot: Dot, row: Value, rows: Value, column: Value, columns: Value) -> Patch:
        return Patch(
            row=self.row + row,
            rows=rows,
            column=self.column + column,
            columns=columns,
            sums=self.sums + row * self.sums_stride + column * dot.sums.itemsize,
            sums_stride=self.sums_stride,
            row_terms=self.row_terms + row * dot.line_sums.itemsize,
            column_sums=self.column_sums + column * dot.line_sums.itemsize,
        )


class Corner(NamedTuple):
    """Where a patch starts in the job."""

    item: Value
    row: Value
    column: Value


class Cursor:
    """One of the job's arrays, from a patch's corner on."""

    def __init__(self, f: Function, layout: Layout, view: Ref, matrix: Value, at: Corner) -> None:
        self.f, self.layout, self.down, self.across = f, layout, view.down, view.across
        self.origin = matrix + (at.item * view.item + at.row * self.down + at.column * self.across)
        self.stride = self.across if layout.across == Step.STRIDED else None

    def address(self, span: Span, row: Value | int) -> Value:
        step = self.layout.format.itemsize if self.layout.across == Step.UNIT else self.across
        address: Value = self.origin + span.start * step + self.down * row
        return address

    def load(self, span: Span, row: Value | int) -> Value:
        address, lanes = self.address(span, row), span.width if self.layout.across else 1
        return self.f.load(address, self.layout.format, lanes, count=span.count, stride=self.stride)

    def store(self, span: Span, row: Value, value: Value) -> None:
        value = self.f.convert(value, self.layout.format)
        self.f.store(self.address(span, row), value, count=span.count, stride=self.stride)


class Site(NamedTuple):
    f: Function
    job: Ref
    block: Ref
    patch: Patch
    corner: Corner
    cursors: dict[int, Cursor]  # by slot
    span: Span
    row: Value
    loaded: dict[int, Value]  # at first, of the arrays that are the same in every row
    careful: bool  # whether the patch has a row that is too extreme for float32
    callee: Any  # the routine that `check` calls

    def read(self, slot: int) -> Value:
        if slot not in self.loaded:
            self.loaded[slot] = self.cursors[slot].load(self.span, self.row)
        return self.loaded[slot]

    def operands(self, operation: Operation, like: Value | None = None) -> list[Value]:
        """In their own formats, or in that of another value."""
        values = [self.read(slot) for slot in operation.operands]
        return values if like is None else [self.f.convert(x, like.format) for x in values]

    def element(self, slot: int, lane: Value) -> Value:
        """The address of one."""
        cursor = self.cursors[slot]
        address: Value = cursor.address(self.span, self.row) + lane * cursor.across
        return address
