"""The register tile: a few rows of A times one panel of B."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.isa.base import Dot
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


@dataclass(frozen=True)
class Tile(Routine):
    """Holds one loop for each tile shape up to `dot.rows` x `dot.vectors`.

    It reads A in whole groups, so up to a group past `depth`; the panel is zero there.
    """

    dot: Dot
    a: Reader
    b: Reader
    folds: bool  # whether sums start from `weight` times the column sums

    # rows, columns, depth; A and its stride; the panel; sums, their stride and whether to add;
    # column sums and their weight
    parameters = (I64, I64, I64, POINTER, I64, POINTER, POINTER, I64, I64, POINTER, I64)

    def emit(self, f: Function, rows: Value, columns: Value, *args: Value) -> None:
        dot = self.dot
        shape = (rows - 1) * dot.vectors + (columns - 1) // dot.lanes
        for case in f.switch(shape, range(dot.rows * dot.vectors)):
            height, width = case // dot.vectors + 1, case % dot.vectors + 1
            self._multiply(f, height, width, columns - (width - 1) * dot.lanes, *args)

    def _multiply(
        self, f: Function, height: int, width: int, last_count: Value, *args: Value
    ) -> None:
        depth, a, a_stride, panel, sums, sums_stride, add, column_sums, weight = args
        dot, b_size = self.dot, self.b.stored.itemsize
        starts = [dot.zero(f)] * width
        if self.folds:
            addresses = (column_sums + v * dot.lanes * I32.itemsize for v in range(width))
            starts = [f.load(x, I32, dot.lanes) * weight.to(I32) for x in addresses]
        accs = [[f.variable(start) for start in starts] for _ in range(height)]
        a_rows = [a + a_stride * row for row in range(height)]

        with f.loop(0, depth, dot.group) as k:
            group = panel + k * (width * dot.lanes * b_size)
            addresses = (group + v * dot.elements * b_size for v in range(width))
            columns = [self.b.load(f, address, dot.elements) for address in addresses]
            for a_row, row in zip(a_rows, accs, strict=True):
                factor = self.a.broadcast(f, dot, a_row + k * self.a.stored.itemsize)
                for acc, column in zip(row, columns, strict=True):
                    acc.set(dot.multiply(f, acc, factor, column))

        results = [
            (sums + sums_stride * i, [dot.finish(acc.get()) for acc in row])
            for i, row in enumerate(accs)
        ]
        for adding in f.either(add.ne(0)):
            store_sums(f, results, adding, last_count)
