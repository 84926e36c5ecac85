"""The layout of a whole B that was packed ahead of time.

Each matrix is a cache line for its witness, then its column sums, then its panels. The array that
stands for it has zero strides inside a matrix, so every element of that array is the witness: a
value as wide as the widest real one. Range scans thus need no special case.
"""

from __future__ import annotations

from typing import TypeVar

from lowgemm.cpu.codegen.function import CACHE_LINE
from lowgemm.cpu.codegen.values import FLAG, I8, DType, Value
from lowgemm.cpu.isa.base import Dot

Size = TypeVar("Size", int, Value)

SUMS_OFFSET = CACHE_LINE


def panel_type(values: DType) -> DType:
    """Panels are no wider than the values, so that they take and stream as few bytes as can be."""
    return I8 if values == FLAG else values


def panels_offset(dot: Dot, columns: Size) -> Size:
    padded = (columns + (dot.lanes - 1)) // dot.lanes * (dot.lanes * dot.line_sums.itemsize)
    return (padded + (SUMS_OFFSET + CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE


def column_bytes(dot: Dot, depth: Size, itemsize: int) -> Size:
    return (depth + (dot.group - 1)) // dot.group * (dot.group * itemsize)


def element_offset(
    dot: Dot, itemsize: int, depth: Value, columns: Value, k: Value, column: Value
) -> Value:
    """Where one element lies in a matrix."""
    within = column % dot.columns
    first = column - within
    width = (columns - first).min(dot.columns).round_up(dot.lanes)
    panel = panels_offset(dot, columns) + first * column_bytes(dot, depth, itemsize)
    return panel + ((k // dot.group * width + within) * dot.group + k % dot.group) * itemsize
