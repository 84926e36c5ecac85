"""A whole B in the layout of `panels.py` or of `grouped.py`."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.abi import Buffer, Kind
from lowgemm.cpu.codegen import CACHE_LINE, compiler
from lowgemm.cpu.operands import panels, scan
from lowgemm.cpu.operands.packing import Destination, Lines, Order, PackPanels
from lowgemm.cpu.operands.panels import Storage
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model import formats
from lowgemm.model.formats import I7, I8, SUB_BYTE, Array, Format
from lowgemm.model.geometry import Shape
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import SEVEN_BITS, Range, factor_format
from lowgemm.model.weights import stack_codes, unstack_codes

_new_codes = itertools.count(1)
_codes: dict[Any, int] = {x: next(_new_codes) for x in formats.OPERANDS}  # as in every process


def code_of(format: Format, stored: Format | None = None) -> int:
    """The byte, never 0, that stands in native code for a format, or for panels of it."""
    key = (format, stored) if stored else format
    code = _codes.get(key) or _codes.setdefault(key, next(_new_codes))
    assert code < 256, "two formats would share a launch"
    return code


def aligned(nbytes: int, alignment: int = CACHE_LINE, make: Any = np.empty) -> Array:
    raw = make(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return np.asarray(raw[start : start + nbytes])


class Panels(PackedMatrix):
    """`data` has a row of bytes for each matrix. `group` is for a format with scales."""

    def __init__(
        self,
        shape: Shape,
        dtype: Any,
        storage: Storage,
        data: Array,
        values: Range = Range.of_format(I8),  # noqa: B008
        group: int = 0,
    ) -> None:
        super().__init__(shape, dtype, (*data.strides[: len(shape) - 2], 0, 0))
        self.storage, self.stored, self.data, self.values = storage, storage.format, data, values
        self._extents = (ctypes.c_int64 * (2 * self.ndim))(*shape, *self.strides)
        format, first = formats.of(self), ctypes.addressof(self._extents)
        buffer = Buffer(data.ctypes.data, first, first + 8 * self.ndim, stride_unit=1)
        buffer.ndim, buffer.itemsize, buffer.kind = self.ndim, format.itemsize, Kind.PACKED
        buffer.code, buffer.group = code_of(format, self.stored), group
        buffer.width = scan.width_of(scan.as_scanned(values, format))
        buffer.part_stride = data.strides[0]
        self._native = bytes(buffer)

    @classmethod
    def of(cls, b: Array, stored: Format | None = None, into: Array | None = None) -> Panels:
        """By default, for the fastest kernel that takes its values. It has two axes or more.

        `into` is zeroed memory for the data.
        """
        format, (*batch, depth, columns) = formats.of(b), b.shape
        values = Range(0, 0) if format.is_float else Range.of_values(b)
        factor = format
        if not (format.is_float or stored):
            factor = factor_format(format, scan.as_scanned(values, format))
        kept = panels.element_format(factor)
        if SEVEN_BITS.holds(values) and not format.is_float and isa.gains_from_small_sums():
            factor, kept = I8, I7
        whole = storage = Storage.of(stored or kept)
        if values.magnitude < 16 and not (format.is_float or stored):
            storage = Storage.of(next(filter(values.fits, SUB_BYTE), whole.format))
        data = _allocate(storage, batch, depth, columns) if into is None else into
        if stored and into is None:  # a layer's bytes are saved and compared, gaps and all
            data[...] = 0
        down, across = b.strides[-2:]
        gathered = Order.GATHER_ACROSS if abs(across) < abs(down) else Order.GATHER_ALONG
        order = {across: Order.ACROSS_LINES, down: Order.ALONG_LINES}.get(b.itemsize, gathered)
        chosen, dot = isa.packer(whole.format)
        reader = Reader(format, factor, panels.element_format(whole.format))
        pack = compiler.function(PackPanels(chosen.target, dot, reader, order, not format.is_float))
        staging = None if storage == whole else _allocate(whole, [], depth, columns)
        for index in np.ndindex(*batch) if columns else ():
            sums, source = data[index].ctypes.data, (b[index].ctypes.data, across, down)
            first = (sums if staging is None else staging.ctypes.data) + panels.offset(dot, columns)
            to = Destination._make([first, dot.columns * whole.column_bytes(depth), sums, 0, 0, 0])
            pack(lines=Lines._make([*source, columns, depth]), to=to)
            if staging is not None:
                runs = (
                    _runs(*x, depth, columns) for x in ((whole, staging), (storage, data[index]))
                )
                for (_, bytes_), (_, stacked) in zip(*runs, strict=True):
                    _stack(bytes_, stacked, storage.format)
        return cls(b.shape, b.dtype, storage, data, values)

    @classmethod
    def of_parts(cls, b: Array, parts: int, stored: Format | None = None) -> Panels:
        """One matrix whose columns are packed in that many equal parts, for as many groups."""
        batch = cls.of(b.reshape(len(b), parts, -1).swapaxes(0, 1), stored)
        return cls(b.shape, b.dtype, batch.storage, batch.data, batch.values)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def plain(self) -> Array:
        (*batch, depth, columns), storage = self.shape, self.storage
        if self.data.ndim > len(batch) + 1:
            shape = (len(self.data), depth, columns // len(self.data))
            return np.hstack(list(Panels(shape, self.dtype, storage, self.data).plain()))
        plain = np.empty(self.shape, formats.of(self).dtype)
        for index in np.ndindex(*batch) if plain.size else ():
            for first, run in _runs(storage, self.data[index], depth, columns):
                for number, panel in enumerate(run):
                    groups = _unstack(panel, storage.format) if storage.stacked > 1 else panel
                    matrix = groups.swapaxes(1, 2).reshape(-1, panel.shape[1])
                    start = first + number * panel.shape[1]
                    part = plain[index][:, start : start + panel.shape[1]]
                    part[...] = matrix[:depth, : part.shape[1]]
        return plain

    def columns(self, numbers: Any) -> Array:
        """Those columns of one matrix of bytes, as rows."""
        (depth, columns), storage = self.shape, self.storage
        lines = np.empty((len(numbers), -(-depth // storage.unit)), f"u{storage.dot.group}")
        for first, run in _runs(storage, self.data, depth, columns):
            panel, line = np.divmod(numbers - first, run.shape[2])
            inside = (panel >= 0) & (panel < len(run))
            lines[inside] = run.view(lines.dtype)[panel[inside], :, line[inside], 0]
        groups = lines.view(np.uint8).reshape(*lines.shape, storage.dot.group)
        groups = _unstack(groups, storage.format, axis=1) if storage.stacked > 1 else groups
        return np.asarray(
            groups.reshape(len(numbers), math.prod(groups.shape[1:]))[:, :depth].view(self.dtype)
        )


def _allocate(storage: Storage, batch: list[int], depth: int, columns: int) -> Array:
    nbytes = storage.matrix_bytes(depth, columns)
    total = math.prod(batch) * nbytes
    return aligned(total + storage.dot.overrun)[:total].reshape(*batch, nbytes)


def _runs(storage: Storage, data: Array, depth: int, columns: int) -> Iterator[tuple[int, Array]]:
    """The full panels, and then a narrow last one: the first column, and [panel][unit][line][k]."""
    (dot, format), each = storage, storage.column_bytes(depth)
    body, padded = data[panels.offset(dot, columns) :], panels.round_up(columns, dot.lanes)
    full = padded - padded % dot.columns
    for first, last, width in ((0, full, dot.columns), (full, padded, padded - full)):
        if first < last:
            dtype = "u1" if format.is_sub_byte else panels.element_format(format).dtype
            run = body[first * each : last * each].view(dtype)
            shape = ((last - first) // width, -(-depth // storage.unit), width, dot.group)
            yield first, run.reshape(shape)


def _stack(groups: Array, stacked: Array, format: Format) -> None:
    padding = ((0, 0), (0, -groups.shape[1] % (8 // format.bits)), (0, 0), (0, 0))
    codes = np.pad(groups.view(np.int8), padding) - np.int8(Range.of_format(format).low)
    stacked[...] = stack_codes(codes.view(np.uint8), format.bits, axis=1)


def _unstack(panel: Array, format: Format, axis: int = 0) -> Array:
    codes = unstack_codes(panel, format.bits, axis)
    return np.asarray(codes.view(np.int8) + np.int8(Range.of_format(format).low))
