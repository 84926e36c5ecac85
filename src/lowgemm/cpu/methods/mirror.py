"""The second pass of a symmetric product: copying a block's upper triangle to the lower one."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import Function, Value, shuffles
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.model.formats import integer


@dataclass(frozen=True)
class Mirror(Driver):
    itemsize: int

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        size, format = self.itemsize, integer(self.itemsize)
        side, down = min(self.target.vector_bytes // size, 16), task.out.down
        top, left = task.block.row, task.block.column
        matrix = task.out.origin + (item * task.out.item - top * down - left * size)
        bottom, right = top + task.rows, left + task.columns

        def at(row: Value, column: Value) -> Value:
            address: Value = matrix + row * down + column * size
            return address

        with f.loop(left, right, side) as j:
            task.poll()
            with f.loop(top, bottom.min(j + side), side) as i:
                for whole in f.either((i + side <= bottom.min(j)) & (j + side <= right)):
                    if whole:
                        square = [f.load(at(i + n, j), format, side) for n in range(side)]
                        for n, line in enumerate(shuffles.transpose(square)):
                            f.store(at(j + n, i), line)
                    else:
                        with f.loop(j, right.min(j + side)) as column:
                            with f.loop(i, bottom.min(i + side).min(column)) as row:
                                f.store(at(column, row), f.load(at(row, column), format))
