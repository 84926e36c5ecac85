"""The driver that copies a matrix whose columns are contiguous to one whose rows are."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.abi import BlockRef, JobRef
from lowgemm.cpu.codegen import Address, Function, Routine, Value, shuffles
from lowgemm.model.formats import integer

_BAND = 4  # squares along a row of the result, so that its cache lines are written whole


@dataclass(frozen=True)
class Transpose(Routine):
    """Slot 0 is the result, and slot 1 its source."""

    itemsize: int

    def emit(self, f: Function, job: JobRef, block: BlockRef, scratch: Address) -> None:
        with f.loop(0, block.items) as item:
            to, source = (
                block.matrix[slot] + x.item * item + x.down * block.row + x.across * block.column
                for slot, x in enumerate((job.views[0], job.views[1]))
            )
            self._copy(
                f, source, job.views[1].across, to, job.views[0].down, block.rows, block.columns
            )

    def _copy(
        self,
        f: Function,
        source: Value,
        across: Value,
        to: Value,
        down: Value,
        rows: Value,
        columns: Value,
    ) -> None:
        size = self.itemsize
        format, side = integer(size), min(self.target.vector_bytes // size, 16)
        with f.loop(0, columns, _BAND * side) as band:
            for ys in f.spans(rows, [side], tail=side):
                for xs in f.spans((columns - band).min(_BAND * side), [side], tail=side):
                    x = band + xs.start
                    numbers = (
                        x + i if xs.count is None else (x + i).min(columns - 1) for i in range(side)
                    )
                    addresses = (source + i * across + ys.start * size for i in numbers)
                    square = [
                        f.load(address, format, side, count=ys.count) for address in addresses
                    ]
                    corner = to + ys.start * down + x * size
                    with f.block() as leave_if:
                        for i, vector in enumerate(shuffles.transpose(square)):
                            if ys.count is not None:
                                leave_if(ys.count <= i)
                            f.store(corner + down * i, vector, count=xs.count)
