"""Moving data between rows and blocks that interleave them, where NumPy is many times slower.

Blocks have the shape (outer, block, within, row, element), and their rows the shape
(outer, row, block * within * element).
"""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.binding.cpython import NdArray, extent
from lowgemm.cpu.codegen import Function, Ref, Routine, compiler, shuffles
from lowgemm.model.formats import Array, integer

type ArrayRef = Annotated[Ref, NdArray]


@dataclass(frozen=True)
class Regroup(Routine):
    within: int
    rows: int
    item_bytes: int  # of the elements that stay together
    adjacent: bool  # whether each block follows the last
    to_rows: bool

    def emit(self, f: Function, blocked: ArrayRef, plain: ArrayRef) -> None:
        """`plain` is contiguous."""
        (outer, outer_stride), (count, stride) = extent(blocked, 0), extent(blocked, 1)
        blocks, rows = blocked.data, plain.data
        dtype = integer(min(self.item_bytes, 8))
        share = self.within * self.item_bytes  # what one block holds of each row
        together = max(self.target.vector_bytes // share, 1)
        with f.loop(0, outer) as o:
            for span in f.spans(count, sorted({together, 1}, reverse=True)):
                lanes = span.width * share // dtype.itemsize
                pieces = self.rows if self.adjacent else span.width
                step = f.constant(lanes * dtype.itemsize) if self.adjacent else stride
                first = blocks + o * outer_stride + span.start * stride
                in_blocks = [first + step * i for i in range(pieces)]
                starts = ((o * self.rows + r) * count + span.start for r in range(self.rows))
                ends = [in_blocks, [rows + start * share for start in starts]]
                sources, destinations = ends if self.to_rows else ends[::-1]
                words = self.item_bytes // dtype.itemsize
                grid = np.arange(lanes * self.rows).reshape(-1, self.rows, words)
                order = grid.swapaxes(0, 1).ravel()
                loaded = [f.load(address, dtype, order.size // len(sources)) for address in sources]
                wanted = np.split(order if self.to_rows else order.argsort(), len(destinations))
                for address, lanes_wanted in zip(destinations, wanted, strict=True):
                    f.store(address, shuffles.gather(loaded, lanes_wanted.tolist()))


@functools.cache
def _compiled(*description: Any) -> Any:
    address = compiler.address(Regroup(isa.best().target, *description))
    return ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(address)


def _move(blocks: Array, rows: Array, to_rows: bool) -> None:
    outer, count, within, ways, elements = blocks.shape
    if not blocks.size:
        return
    assert rows.size == blocks.size
    block = blocks[0, 0]
    if block.flags.c_contiguous and rows.flags.c_contiguous and rows.dtype == blocks.dtype:
        adjacent = count == 1 or blocks.strides[1] == block.nbytes
        run = _compiled(within, ways, elements * blocks.itemsize, adjacent, to_rows)
        run(blocks, rows)
    elif to_rows:
        rows[...] = np.moveaxis(blocks, 3, 1).reshape(rows.shape)
    else:
        blocks[...] = np.moveaxis(rows.reshape(outer, ways, count, within, elements), 1, 3)


def split(blocks: Array, rows: Array | None = None) -> Array:
    if rows is None:
        outer, count, within, ways, elements = blocks.shape
        rows = np.empty((outer, ways, count * within * elements), blocks.dtype)
    _move(blocks, rows, to_rows=True)
    return rows


def merge(rows: Array, blocks: Array) -> None:
    _move(blocks, rows, to_rows=False)
