"""The steps around a search's product, as builtins: NumPy would take longer than a small search."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from lowgemm.cpu import isa
from lowgemm.cpu.binding import cpython
from lowgemm.cpu.binding.cpython import ArrayFunction, extent
from lowgemm.cpu.codegen import Function, Ref, Target
from lowgemm.cpu.epilogue import top
from lowgemm.cpu.operands.norms import SquaredNorms
from lowgemm.cpu.operands.packing import Lines
from lowgemm.model import formats
from lowgemm.model.formats import I32, I64, Array


@dataclass(frozen=True)
class _Norms(ArrayFunction):
    adjacent: SquaredNorms
    strided: SquaredNorms

    def body(self, f: Function, matrix: Ref, to: Ref) -> None:
        (rows, down), (depth, across) = extent(matrix, 0), extent(matrix, 1)
        lines = Lines(matrix.data, down, across, rows, depth)
        for adjacent in f.either(across.eq(1)):
            f.run(self.adjacent if adjacent else self.strided, matrix=lines, to=to.data)


@functools.cache
def _norms(stored: Any, result: Any) -> Any:
    target, types = isa.best().target, [formats.find(x) or I64 for x in (stored, result)]
    parts = (SquaredNorms(target, types[0], types[1], adjacent) for adjacent in (True, False))
    return cpython.builtin(b"lowgemm_norms", _Norms(target, *parts))


def squared_norms(matrix: Array, to: Array) -> Array:
    """Of each row of 8-bit values, into a contiguous array of integers."""
    _norms(matrix.dtype, to.dtype)(matrix, to)
    return to


@dataclass(frozen=True)
class _Drain(ArrayFunction):
    def body(self, f: Function, records: Ref, thresholds: Ref, ranks: Ref, indices: Ref) -> None:
        queries, stride = extent(records, 0)
        with f.loop(0, queries) as query:
            record = records.data + query * stride
            first = query * f.load(record)
            results = ranks.data + first * I32.itemsize, indices.data + first * I64.itemsize
            top.drain(f, record, extent(records, 1)[0], *results)
            f.store(thresholds.data + query * I32.itemsize, f.constant(top.NO_RANK, I32))


@functools.cache
def drainer() -> Any:
    """(records, thresholds, ranks, indices): empties the heaps into the last two."""
    return cpython.builtin(b"lowgemm_drain", _Drain(Target()))
