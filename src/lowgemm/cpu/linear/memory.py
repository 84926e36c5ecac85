"""A whole layer as one array of bytes: a header, its vectors, and then its packed weights.

Kernels run straight from it. The header says how the weights were packed, so that the array can
travel inside a recorded graph, and be packed again for a CPU that needs another layout.
"""

from __future__ import annotations

import functools
import hashlib
from ctypes import Structure, c_float, c_int32, c_int64, c_uint8, sizeof
from typing import Any, NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen.function import CACHE_LINE
from lowgemm.cpu.codegen.values import F16, F32, I8, U8, DType
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels.driver import round_up
from lowgemm.cpu.kernels.panels import Size, column_bytes, panels_offset
from lowgemm.cpu.linear.grouped import GroupedLayout
from lowgemm.cpu.prepacked import Panels
from lowgemm.cpu.runtime import scratch
from lowgemm.model.problem import Array
from lowgemm.model.weights import HADAMARD, NUMBERED_ACTIVATIONS, Weights, is_valid_form

# Saved graphs hold these bytes, so any change to what they mean needs a new number.
_VERSION = 1
_SCALE_TYPES = {x.itemsize: x for x in (F16, F32)}


class Header(Structure):
    _fields_ = (
        ("version", c_int64),
        ("rows", c_int64),
        ("depth", c_int64),
        ("group", c_int64),
        ("bits", c_int32),
        ("rotated", c_int32),
        ("activation", c_int32),
        ("group_scale_bytes", c_int32),
        ("safe_row_scale", c_float),
        ("layout", c_int32 * 6),  # see `_layout`
        ("digest", c_uint8 * 32),  # of all the rest, so that equal headers mean equal layers
    )


HEADER_BYTES = round_up(sizeof(Header), CACHE_LINE)

# In order: each one's type, and whether it has an element for each input or for each output.
_VECTORS: dict[str, tuple[DType, bool]] = {
    "balance": (F32, True),
    "mean": (F32, True),
    "scale": (F32, False),
    "bias": (F32, False),
    "centred": (np.dtype(bool), False),
}


def vector_offsets(rows: Size, depth: Size) -> dict[str, Size]:
    """Where each vector starts, and where they "end". Each is padded with zeros to whole blocks."""
    offsets, start = {}, rows * 0 + HEADER_BYTES
    for name, (dtype, by_input) in _VECTORS.items():
        offsets[name] = start
        blocks = ((depth if by_input else rows) + (HADAMARD - 1)) // HADAMARD
        start = start + blocks * (HADAMARD * dtype.itemsize)
    return offsets | {"end": start}


@functools.cache
def row_wise_dot() -> tuple[Isa, Dot]:
    """The one that multiplies weights with groups."""
    return next(
        (x, dot) for x in isa.usable() for dot in x.dots if I8 in dot.takes and not dot.tiled_only
    )


def _native_dot(group: int) -> Dot:
    return row_wise_dot()[1] if group else isa.packer(I8)[1]


def _layout(dot: Dot) -> tuple[int, ...]:
    """All that the packed bytes depend on."""
    signed_codes = GroupedLayout(dot, 8, F32).code_type == I8
    return dot.lanes, dot.columns, dot.group, dot.line_sums.itemsize, dot.overrun, signed_codes


class Form(NamedTuple):
    """What a header says, once it is checked."""

    rows: int
    depth: int
    bits: int
    group: int
    rotated: bool
    activation: str | None
    dot: Dot
    grouped: GroupedLayout | None
    is_native: bool  # whether this CPU's kernels read its layout
    start: int  # of the packed weights
    nbytes: int


@functools.lru_cache(4096)  # a recorded graph asks on every call
def _form(raw: bytes) -> Form:
    h = Header.from_buffer_copy(raw.ljust(HEADER_BYTES, b"\0"))
    if h.version != _VERSION:
        raise ValueError(
            f"the layer's bytes have version {h.version}, but this lowgemm reads {_VERSION}"
        )
    native = _native_dot(h.group)
    dots = (native, *(dot for each in isa.ALL for dot in each.dots if I8 in dot.takes))
    dot = next((x for x in dots if _layout(x) == tuple(h.layout)), None)
    valid = h.rows >= 0 and is_valid_form(h.depth, h.bits, h.group, h.rotated, h.activation)
    if dot is None or not valid or (h.group and h.group_scale_bytes not in _SCALE_TYPES):
        raise ValueError("the layer's header is damaged")
    grouped = GroupedLayout(dot, h.bits, _SCALE_TYPES[h.group_scale_bytes]) if h.group else None
    if grouped:
        panels, groups, each = grouped.shape(h.rows, h.depth, h.group)
        packed = panels * groups * each
    else:
        body = round_up(h.rows, dot.lanes) * column_bytes(dot, h.depth, 1)
        packed = round_up(panels_offset(dot, h.rows) + body, CACHE_LINE)
    start = vector_offsets(h.rows, h.depth)["end"]
    return Form(
        *(h.rows, h.depth, h.bits, h.group, bool(h.rotated), NUMBERED_ACTIVATIONS[h.activation]),
        dot=dot,
        grouped=grouped,
        is_native=dot is native,
        start=start,
        nbytes=start + packed + _tail(dot),
    )


def _tail(dot: Dot) -> int:
    """Spare bytes, which also give a layer with no weights an address for them."""
    return max(dot.overrun, 1)


class Memory:
    def __init__(self, data: Array) -> None:
        """Kernels trust the header's sizes, so they are checked against the array's."""
        if data.dtype != U8 or data.ndim != 1 or not data.flags.c_contiguous:
            raise ValueError(f"the layer's bytes must be a contiguous uint8 vector, got {data!r}")
        self.data, self.header = data, data[:HEADER_BYTES].tobytes()
        self.form = _form(self.header)
        if len(data) != self.form.nbytes:
            raise ValueError(f"the layer needs {self.form.nbytes} bytes, but has {len(data)}")

    @classmethod
    def of(cls, weights: Weights) -> Memory:
        """In this CPU's layout."""
        (rows, depth), scales = weights.codes.shape, weights.group_scale
        header = Header(
            version=_VERSION,
            rows=rows,
            depth=depth,
            group=weights.group,
            bits=weights.bits,
            rotated=weights.rotated,
            activation=NUMBERED_ACTIVATIONS.index(weights.activation),
            group_scale_bytes=0 if scales is None else scales.itemsize,
            safe_row_scale=weights.safe_row_scale(),
            layout=_layout(_native_dot(weights.group)),
        )
        form = _form(bytes(header))
        if form.grouped and scales is not None and weights.group_zero is not None:
            packed = form.grouped.pack(weights.codes, scales, weights.group_zero, form.group)
        else:
            packed = Panels.of(*isa.packer(I8), weights.codes.T, I8).storage
        data = scratch.aligned(form.nbytes)
        data[:] = 0
        data[: sizeof(Header)] = np.frombuffer(bytes(header), U8)
        memory = cls(data)
        memory._packed()[:] = packed.reshape(-1)
        for name in _VECTORS:
            memory.vector(name)[:] = getattr(weights, name)
        Header.from_buffer(data.data).digest[:] = hashlib.sha256(data.data).digest()
        return cls(data)

    def vector(self, name: str) -> Array:
        (dtype, by_input), form = _VECTORS[name], self.form
        offset = vector_offsets(form.rows, form.depth)[name]
        return np.ndarray(form.depth if by_input else form.rows, dtype, self.data, offset)

    def _packed(self) -> Array:
        return self.data[self.form.start : -_tail(self.form.dot)]

    def weights(self) -> Weights:
        """A copy, in the form that depends on no CPU."""
        form = self.form
        rest: dict[str, Any] = {name: self.vector(name).copy() for name in _VECTORS}
        rest |= {"rotated": form.rotated, "activation": form.activation}
        if form.grouped is None:
            panels = Panels(form.dot, I8, (form.depth, form.rows), self._packed())
            return Weights(panels.unpacked(I8).T.copy(), **rest)
        codes, scale, zero = form.grouped.unpack(self._packed(), form.rows, form.depth, form.group)
        return Weights(
            codes, bits=form.bits, group=form.group, group_scale=scale, group_zero=zero, **rest
        )
