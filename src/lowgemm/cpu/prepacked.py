"""Packing a whole B into the layout of `kernels/panels.py`, and reading it back."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import numpy as np

from lowgemm.cpu.codegen import compiler, halves
from lowgemm.cpu.codegen.function import CACHE_LINE
from lowgemm.cpu.codegen.values import DType
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels.packing import Order, PackPanels
from lowgemm.cpu.kernels.panels import SUMS_OFFSET, column_bytes, panel_type, panels_offset
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.runtime import scratch
from lowgemm.model.problem import Array

_PACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(PackPanels.parameters))


class Panels(NamedTuple):
    """The storage of a packed array, and how to read it."""

    dot: Dot
    values: DType
    shape: tuple[int, ...]  # with two axes or more
    storage: Array  # bytes, with one row for each matrix

    @classmethod
    def of(cls, isa: Isa, dot: Dot, b: Array, values: DType) -> Panels:
        (*batch, depth, columns), kept = b.shape, panel_type(values)
        each_column, start = column_bytes(dot, depth, kept.itemsize), panels_offset(dot, columns)
        nbytes = start + math.ceil(columns / dot.lanes) * dot.lanes * each_column
        nbytes += -nbytes % CACHE_LINE
        total = math.prod(batch) * nbytes
        storage = scratch.aligned(total + dot.overrun)[:total].reshape(*batch, nbytes)
        down, across = b.strides[-2:]
        gathered = Order.GATHER_ACROSS if abs(across) < abs(down) else Order.GATHER_ALONG
        order = {across: Order.ACROSS_LINES, down: Order.ALONG_LINES}.get(b.itemsize, gathered)
        is_float = kept.kind == "f"
        reader = Reader.plain(halves.carrier(kept)) if is_float else Reader(b.dtype, values, kept)
        pack = _PACK(compiler.address(PackPanels(isa.target, dot, reader, order, not is_float)))
        for index in np.ndindex(*batch) if columns else ():
            source, to = (
                (b[index].ctypes.data, across, down, columns, depth),
                storage[index].ctypes.data,
            )
            pack(*source, to + start, dot.columns * each_column, to + SUMS_OFFSET, 0)
        return cls(dot, values, b.shape, storage)

    def facade(self, dtype: DType, witness: int) -> Array:
        first = self.storage[..., : dtype.itemsize].view(dtype)
        first[...] = witness
        strides = (*self.storage.strides[:-1], 0, 0)
        return np.lib.stride_tricks.as_strided(first, self.shape, strides, writeable=False)

    def unpacked(self, dtype: DType) -> Array:
        dot, (*batch, depth, columns) = self.dot, self.shape
        plain, padded_depth = np.empty(self.shape, dtype), column_bytes(dot, depth, 1)
        body = self.storage[..., panels_offset(dot, columns) :].view(panel_type(self.values))
        for first in range(0, columns if plain.size else 0, dot.columns):
            width = math.ceil(min(dot.columns, columns - first) / dot.lanes) * dot.lanes
            panel = body[..., first * padded_depth : (first + width) * padded_depth]
            groups = panel.reshape(*batch, -1, width, dot.group).swapaxes(-1, -2)
            matrix = groups.reshape(*batch, padded_depth, width)
            plain[..., first : first + width] = matrix[..., :depth, : columns - first]
        return plain
