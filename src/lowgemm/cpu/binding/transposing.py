"""Copying images between channels-first and channels-last, where NumPy is many times slower."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.binding import cpython
from lowgemm.cpu.binding.cpython import ArrayFunction, extent
from lowgemm.cpu.codegen import Function, Ref, shuffles
from lowgemm.model.formats import Array, integer

_BAND = 4  # squares along a row of the result, so that its cache lines are written whole


@dataclass(frozen=True)
class _Transpose(ArrayFunction):
    itemsize: int

    def body(self, f: Function, source: Ref, to: Ref) -> None:
        """Both have one shape. `source` is contiguous down its columns, and `to` along its rows."""
        format, side = integer(self.itemsize), min(self.target.vector_bytes // self.itemsize, 16)
        (rows, down), (columns, across) = extent(to, 0), extent(source, 1)
        with f.loop(0, columns, _BAND * side) as band:
            for ys in f.spans(rows, [side], tail=side):
                for xs in f.spans((columns - band).min(_BAND * side), [side], tail=side):
                    x = band + xs.start
                    numbers = (
                        x + i if xs.count is None else (x + i).min(columns - 1) for i in range(side)
                    )
                    addresses = (
                        source.data + i * across + ys.start * self.itemsize for i in numbers
                    )
                    square = [
                        f.load(address, format, side, count=ys.count) for address in addresses
                    ]
                    corner = to.data + ys.start * down + x * self.itemsize
                    with f.block() as leave_if:
                        for i, vector in enumerate(shuffles.transpose(square)):
                            if ys.count is not None:
                                leave_if(ys.count <= i)
                            f.store(corner + down * i, vector, count=xs.count)


@functools.cache
def _transposer(itemsize: int) -> Any:
    return cpython.builtin(b"lowgemm_transpose", _Transpose(isa.best().target, itemsize))


def contiguous(array: Array, split: int) -> Array:
    """A copy. It is quick for a batch whose items have their axes from `split` on outermost."""
    result = np.empty(array.shape, array.dtype)
    others = range(1, array.ndim)
    order = (*others[split - 1 :], *others[: split - 1])
    if array.size and array.transpose(0, *order)[0].flags.c_contiguous:
        columns = int(np.prod(array.shape[split:]))
        for source, to in zip(array, result, strict=True):
            rows = source.transpose([axis - 1 for axis in order]).reshape(columns, -1).T
            _transposer(array.itemsize)(rows, to.reshape(-1, columns))
    else:
        result[...] = array
    return result
