"""The layout of a B that was packed ahead of time: each matrix's column sums, then its panels."""

from __future__ import annotations

from typing import TypeVar

from lowgemm.cpu.codegen import CACHE_LINE, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.model.formats import BOOL, I8, Format

Size = TypeVar("Size", int, Value)


def round_up(size: Size, multiple: int) -> Size:
    return (size + (multiple - 1)) // multiple * multiple


def element_format(values: Format) -> Format:
    """Panels are no wider than the values, so that they take and stream as few bytes as can be."""
    return I8 if values == BOOL else values


def layout_of(dot: Dot) -> tuple[int, ...]:
    """All about a dot that its panels depend on."""
    return dot.lanes, dot.columns, dot.group, dot.line_sums.itemsize


def offset(dot: Dot, columns: Size) -> Size:
    """Where the first panel starts."""
    return round_up(round_up(columns, dot.lanes) * dot.line_sums.itemsize, CACHE_LINE)


def column_bytes(dot: Dot, depth: Size, itemsize: int) -> Size:
    return round_up(depth, dot.group) * itemsize


def matrix_bytes(dot: Dot, depth: int, columns: int, itemsize: int) -> int:
    body = round_up(columns, dot.lanes) * column_bytes(dot, depth, itemsize)
    return round_up(offset(dot, columns) + body, CACHE_LINE)


def element_offset(
    dot: Dot, itemsize: int, depth: Value, columns: Value, k: Value, column: Value
) -> Value:
    """Where one element lies in a matrix."""
    within = column % dot.columns
    first = column - within
    width = (columns - first).min(dot.columns).round_up(dot.lanes)
    panel = offset(dot, columns) + first * column_bytes(dot, depth, itemsize)
    return panel + ((k // dot.group * width + within) * dot.group + k % dot.group) * itemsize
