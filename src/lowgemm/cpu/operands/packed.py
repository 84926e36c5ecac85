"""A whole B in the layout of `panels.py` or of `grouped.py`."""

from __future__ import annotations

import ctypes
import itertools
import math
from typing import Any

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.abi import Buffer, Kind
from lowgemm.cpu.codegen import CACHE_LINE, compiler
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands import panels, scan
from lowgemm.cpu.operands.packing import Destination, Lines, Order, PackPanels
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model import formats
from lowgemm.model.formats import I8, Array, Format
from lowgemm.model.geometry import Shape
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import Range, factor_format

_new_codes = itertools.count(1)
_codes = {format: next(_new_codes) for format in formats.BY_NAME.values()}  # as in every process


def code_of(format: Format) -> int:
    """The byte, never 0, that stands for a format in native code."""
    return _codes.get(format) or _codes.setdefault(format, next(_new_codes))


def aligned(nbytes: int, alignment: int = CACHE_LINE) -> Array:
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


class Panels(PackedMatrix):
    """`storage` has a row of bytes for each matrix. `group` is for a format with scales."""

    def __init__(
        self,
        shape: Shape,
        dtype: Any,
        dot: Dot,
        storage: Array,
        values: Range = Range.of_format(I8),  # noqa: B008
        group: int = 0,
    ) -> None:
        super().__init__(shape, dtype, (*storage.strides[:-1], 0, 0))
        self.dot, self.storage, self.values = dot, storage, values
        self._extents = (ctypes.c_int64 * (2 * self.ndim))(*shape, *self.strides)
        format, first = formats.of(self), ctypes.addressof(self._extents)
        buffer = Buffer(storage.ctypes.data, first, first + 8 * self.ndim, stride_unit=1)
        buffer.ndim, buffer.itemsize, buffer.kind = self.ndim, format.itemsize, Kind.PACKED
        buffer.code, buffer.group = code_of(format), group
        buffer.width = scan.width_of(scan.as_scanned(values, format))
        self._native = bytes(buffer)

    @classmethod
    def of(cls, b: Array) -> Panels:
        """For the fastest kernel that takes its values. It has two axes or more."""
        format, (*batch, depth, columns) = formats.of(b), b.shape
        values = Range(0, 0) if format.is_float else Range.of_values(b)
        factor = _factor(format, values)
        (chosen, dot), kept = isa.packer(factor), panels.element_format(factor)
        nbytes = panels.matrix_bytes(dot, depth, columns, kept.itemsize)
        total = math.prod(batch) * nbytes
        storage = aligned(total + dot.overrun)[:total].reshape(*batch, nbytes)
        down, across = b.strides[-2:]
        gathered = Order.GATHER_ACROSS if abs(across) < abs(down) else Order.GATHER_ALONG
        order = {across: Order.ACROSS_LINES, down: Order.ALONG_LINES}.get(b.itemsize, gathered)
        reader, summing = Reader(format, factor, kept), not format.is_float
        pack: Any = compiler.function(PackPanels(chosen.target, dot, reader, order, summing))
        stride = dot.columns * panels.column_bytes(dot, depth, kept.itemsize)
        for index in np.ndindex(*batch) if columns else ():
            sums, source = storage[index].ctypes.data, (b[index].ctypes.data, across, down)
            to = Destination._make([sums + panels.offset(dot, columns), stride, sums, 0, 0, 0])
            pack(lines=Lines._make([*source, columns, depth]), to=to)
        return cls(b.shape, b.dtype, dot, storage, values)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def plain(self) -> Array:
        dot, (*batch, depth, columns), format = self.dot, self.shape, formats.of(self)
        plain, padded_depth = np.empty(self.shape, format.dtype), panels.column_bytes(dot, depth, 1)
        kept = panels.element_format(_factor(format, self.values))
        body = self.storage[..., panels.offset(dot, columns) :].view(kept.dtype)
        for first in range(0, columns if plain.size else 0, dot.columns):
            width = math.ceil(min(dot.columns, columns - first) / dot.lanes) * dot.lanes
            panel = body[..., first * padded_depth : (first + width) * padded_depth]
            groups = panel.reshape(*batch, padded_depth // dot.group, width, dot.group)
            matrix = groups.swapaxes(-1, -2).reshape(*batch, padded_depth, width)
            plain[..., first : first + width] = matrix[..., :depth, : columns - first]
        return plain


def _factor(format: Format, values: Range) -> Format:
    return format if format.is_float else factor_format(format, scan.as_scanned(values, format))
