"""The register tile: a few rows of A times one panel of B."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.isa.base import Dot, TileCall
from lowgemm.cpu.kernels.reader import Reader


def store_sums(
    f: Function,
    rows: list[tuple[Value, list[Value]]],
    add: bool,
    last_count: Value | None = None,
    stride: Value | None = None,
) -> None:
    """Write each row's vectors at its address, or add them to what is there."""
    for address, vectors in rows:
        for v, vector in enumerate(vectors):
            at, count = address + v * vector.nbytes, last_count if vector is vectors[-1] else None
            earlier = (
                f.load(at, vector.dtype, vector.lanes, count=count, stride=stride) if add else None
            )
            f.store(at, vector if earlier is None else earlier + vector, count=count, stride=stride)


def strips(f: Function, rows: Value, most: int, unit: int) -> Iterator[tuple[Value, Value]]:
    """(first row, height). The last two are evened out: a very short one is bound by its loads."""
    done = f.variable(0)
    with f.repeat() as leave_if:
        row = done.get()
        left = rows - row
        height = (left <= most).select(left, left.ceil_div(2).round_up(unit).min(most))
        yield row, height
        done.set(row + height)
        leave_if(done >= rows)


@dataclass(frozen=True)
class Tile(Routine):
    """Holds one loop for each tile shape up to `dot.rows` x `dot.vectors`.

    It reads A in whole groups, so up to a group past `depth`; the panel is zero there.
    """

    dot: Dot
    a: Reader
    b: Reader
    folds: bool  # whether sums start from `weight` times the column sums
    lookahead: int  # rows of A beyond the tile's first that it prefetches, or 0

    parameters = (I64, I64, I64, POINTER, I64, POINTER, POINTER, I64, I64, POINTER, I64)

    def emit(self, f: Function, *args: Value) -> None:
        dot, t = self.dot, TileCall(*args)
        if dot.own_tile:
            return dot.emit_tile(f, t, self.a.result, self.b.result)
        shape = (t.rows - 1) * dot.vectors + (t.columns - 1) // dot.lanes
        for case in f.switch(shape, range(dot.rows * dot.vectors)):
            self._multiply(f, t, case // dot.vectors + 1, case % dot.vectors + 1)

    def _multiply(self, f: Function, t: TileCall, height: int, width: int) -> None:
        dot, b_size = self.dot, self.b.stored.itemsize
        starts = [dot.zero(f)] * width
        if self.folds:
            addresses = (t.column_sums + v * dot.lanes * I32.itemsize for v in range(width))
            starts = [f.load(x, I32, dot.lanes) * t.weight.to(I32) for x in addresses]
        rows = range(0, height, dot.rows_together)
        accs = [[f.variable(dot.for_rows(start)) for start in starts] for _ in rows]

        with f.loop(0, t.depth, dot.group) as k:
            group = t.panel + k * (width * dot.lanes * b_size)
            addresses = (group + v * dot.elements * b_size for v in range(width))
            columns = (self.b.load(f, address, dot.elements) for address in addresses)
            if self.lookahead:  # at the pace of reading, which covers rows that follow each other
                f.prefetch(
                    t.a + t.a_stride * self.lookahead + k * (height * self.a.stored.itemsize)
                )
            factors = self._factors(f, t, height, k)
            # The operand that takes fewer registers is held, and the other passes through.
            if dot.by_lane:
                held = list(factors)
                for v, column in enumerate(columns):
                    for row, factor in zip(accs, held, strict=True):
                        row[v].set(dot.multiply(f, row[v], factor, column))
            else:
                held = list(columns)
                for row, factor in zip(accs, factors, strict=True):
                    for acc, column in zip(row, held, strict=True):
                        acc.set(dot.multiply(f, acc, factor, column))

        finished = [
            x for row in accs for x in zip(*(dot.rows_of(acc.get()) for acc in row), strict=True)
        ]
        results = [(t.sums + t.sums_stride * i, list(finished[i])) for i in range(height)]
        for adding in f.either(t.add.ne(0)):
            store_sums(f, results, adding, t.columns - (width - 1) * dot.lanes)

    def _factors(self, f: Function, t: TileCall, height: int, k: Value) -> Iterator[Value]:
        """For each accumulator's rows, their group at depth k, repeated across a vector."""
        dot, size = self.dot, self.a.stored.itemsize
        if not dot.by_lane:
            for row in range(height):
                yield self.a.broadcast(f, dot, t.a + t.a_stride * row + k * size)
            return
        vectors, together = -(-height // dot.lanes), dot.rows_together
        for v in range(vectors):
            address = t.a + (k * (vectors * dot.lanes) + v * dot.elements) * size
            groups = self.a.load(f, address, dot.elements).view(np.dtype(f"u{dot.group * size}"))
            for row in range(0, min(height - v * dot.lanes, dot.lanes), together):
                yield groups.shuffle([*range(row, row + together)] * (dot.lanes // together)).view(
                    self.a.result
                )
