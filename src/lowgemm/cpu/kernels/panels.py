"""A whole B packed ahead of time: each matrix is its column sums, and then its panels."""

from __future__ import annotations

import ctypes
import math
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lowgemm.cpu.codegen.function import CACHE_LINE
from lowgemm.cpu.codegen.values import I8, I32, DType, Value
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels.packing import Order, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.runtime import compiler, scratch
from lowgemm.model.problem import Array

Size = TypeVar("Size", int, Value)

_PACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(PackPanels.parameters))


def header_bytes(columns: Size) -> Size:
    return (columns * I32.itemsize + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE


def column_bytes(dot: Dot, depth: Size, itemsize: int) -> Size:
    return (depth + (dot.group - 1)) // dot.group * (dot.group * itemsize)


def _matrix_bytes(dot: Dot, depth: int, columns: int, itemsize: int) -> int:
    padded = math.ceil(columns / dot.lanes) * dot.lanes
    return header_bytes(columns) + padded * column_bytes(dot, depth, itemsize)


def pack(isa: Isa, dot: Dot, b: Array) -> Array:
    """Returns the read-only array that `PackedOperand` describes. `b` has two axes or more."""
    (*batch, depth, columns), size = b.shape, b.itemsize
    each = _matrix_bytes(dot, depth, columns, size)
    storage = scratch.aligned(nbytes(dot, b)).reshape(*batch, each)
    down, across = b.strides[-2:]
    order = {across: Order.ACROSS_LINES, down: Order.ALONG_LINES}.get(size, Order.NEITHER)
    packer = PackPanels(isa.target, dot, Reader(b.dtype, b.dtype, panel_type(b.dtype)), order, True)
    run, stride = _PACK(compiler.address(packer)), dot.columns * column_bytes(dot, depth, size)
    for index in np.ndindex(*batch) if columns else ():
        source, to = b[index].ctypes.data, storage[index].ctypes.data
        run(source, across, down, columns, depth, to + header_bytes(columns), stride, to, 0)
    return as_strided(storage.view(b.dtype), b.shape, (*storage.strides[:-1], 0, 0), writeable=False)


def panel_type(dtype: DType) -> DType:
    """Panels keep B's own width, so that a packed B is no larger and streams no slower."""
    return I8 if dtype.kind == "b" else dtype


def unpack(dot: Dot, panels: Array) -> Array:
    """The plain values again."""
    (*batch, depth, columns), size = panels.shape, panels.itemsize
    plain = np.empty(panels.shape, panels.dtype)
    if not plain.size:
        return plain
    length = _matrix_bytes(dot, depth, columns, size) // size
    storage = as_strided(panels, (*batch, length), (*panels.strides[:-2], size))
    body, padded_depth = storage[..., header_bytes(columns) // size :], column_bytes(dot, depth, 1)
    for first in range(0, columns, dot.columns):
        panel = body[..., first * padded_depth : (first + dot.columns) * padded_depth]
        groups = panel.reshape(*batch, padded_depth // dot.group, -1, dot.group)
        matrix = groups.swapaxes(-1, -2).reshape(*batch, padded_depth, -1)
        plain[..., first : first + dot.columns] = matrix[..., :depth, : columns - first]
    return plain


def nbytes(dot: Dot, panels: Array) -> int:
    *batch, depth, columns = panels.shape
    return math.prod(batch) * _matrix_bytes(dot, depth, columns, panels.itemsize)
