"""A whole layer as one array of bytes: a header, its vectors, and then its packed weights.

Kernels run straight from it. The header says how the weights were packed, so that the array can
travel inside a recorded graph, and be packed again for a CPU that needs another layout.
"""

from __future__ import annotations

import functools
import hashlib
import math
from ctypes import Structure, c_int32, c_int64, c_uint8, sizeof
from typing import Any, NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands import grouped, panels
from lowgemm.cpu.operands.grouped import GroupedLayout
from lowgemm.cpu.operands.packed import Panels, aligned
from lowgemm.cpu.operands.panels import round_up
from lowgemm.model.epilogue import Source
from lowgemm.model.formats import BOOL, F16, F32, I7, I8, SMALL_PAIRS, Array, Format
from lowgemm.model.weights import (
    HADAMARD,
    NUMBERED_ACTIVATIONS,
    SMALL_PAIR,
    Weights,
    is_valid_form,
    levels,
    pair_sizes,
)

# Saved graphs hold these bytes, so any change to what they mean needs a new number.
_VERSION = 2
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
        ("has_small_pairs", c_int32),
        ("layout", c_int32 * 6),  # see `layout_of`
        # Digests, for compiled graphs: of the fields above, and of how it quantizes its rows.
        ("kind", c_int64),
        ("inputs", c_int64),
        ("digest", c_uint8 * 32),  # of all the rest, so that equal headers mean equal layers
    )


HEADER_BYTES = round_up(sizeof(Header), CACHE_LINE)

# In order: each one's format, and the field of the header that gives its length, if it has one.
_VECTORS = {
    "balance": (F32, "depth"),
    "mean": (F32, "depth"),
    "safe_row_scale": (F32, ""),
    "scale": (F32, "rows"),
    "bias": (F32, "rows"),
    "centred": (BOOL, "rows"),
}


def _stored(bits: int, has_small_pairs: bool) -> Format:
    return I7 if bits == 7 else SMALL_PAIRS if has_small_pairs else I8


def _native_dot(group: int, bits: int, has_small_pairs: bool) -> Dot:
    return grouped.dot(bits) if group else isa.packer(_stored(bits, has_small_pairs))[1]


def short_digest(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(map(bytes, parts))).digest()[:7], "little")


def layout_of(dot: Dot) -> tuple[int, ...]:
    """All that the packed bytes depend on."""
    return *panels.layout_of(dot), dot.overrun, GroupedLayout(dot, I8).code_format == I8


class Form(NamedTuple):
    """What a header says, once it is checked."""

    rows: int
    depth: int
    bits: int
    group: int
    rotated: bool
    activation: str | None
    storage: panels.Storage
    grouped: GroupedLayout | None
    offsets: dict[str, int]  # of the vectors
    is_native: bool  # whether this CPU's kernels read its layout
    start: int  # of the packed weights
    nbytes: int

    @property
    def source(self) -> Source:
        return Source("quantizing", self.rotated, levels(self.bits))


@functools.lru_cache(4096)  # a recorded graph asks on every call
def _form(raw: bytes) -> Form:
    h = Header.from_buffer_copy(raw.ljust(HEADER_BYTES, b"\0"))
    if h.version != _VERSION:
        raise ValueError(
            f"the layer's bytes have version {h.version}, but this lowgemm reads {_VERSION}"
        )
    native = _native_dot(h.group, h.bits, h.has_small_pairs)
    dots = (native, *(dot for each in isa.ALL for dot in each.dots if I8 in dot.takes))
    dot = next((x for x in dots if layout_of(x) == tuple(h.layout)), None)
    valid = h.rows >= 0 and is_valid_form(h.depth, h.bits, h.group, h.rotated, h.activation)
    if dot is None or not valid or (h.group and h.group_scale_bytes not in _SCALE_TYPES):
        raise ValueError("the layer's header is damaged")
    layout, packed = None, panels.Storage(dot, I8).matrix_bytes(h.depth, h.rows)
    if h.group:
        scale = _SCALE_TYPES[h.group_scale_bytes]
        layout = GroupedLayout(dot, grouped.format_of(h.bits, scale, h.group))
        packed = math.prod(layout.shape(h.rows, h.depth, h.group))
    offsets, start = {}, HEADER_BYTES
    for name, (format, length) in _VECTORS.items():  # padded with zeros, as `Source` asks
        offsets[name], count = start, round_up(getattr(h, length), HADAMARD) if length else 1
        start += round_up(count * format.itemsize, CACHE_LINE)
    return Form(
        *(h.rows, h.depth, h.bits, h.group, bool(h.rotated), NUMBERED_ACTIVATIONS[h.activation]),
        storage=panels.Storage(dot, _stored(h.bits, h.has_small_pairs)),
        grouped=layout,
        offsets=offsets,
        is_native=dot is native,
        start=start,
        nbytes=start + packed + _tail(dot),
    )


def _tail(dot: Dot) -> int:
    """Spare bytes, which also give a layer with no weights an address for them."""
    return max(dot.overrun, 1)


def check_bytes(data: Array, header_bytes: int) -> bytes:
    """Returns the header."""
    if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
        raise ValueError(f"the layer's bytes must be a contiguous uint8 vector, got {data!r}")
    return data[:header_bytes].tobytes()


class Memory:
    def __init__(self, data: Array) -> None:
        """Kernels trust the header's sizes, so they are checked against the array's."""
        self.data, self.header = data, check_bytes(data, HEADER_BYTES)
        self.form = _form(self.header)
        self.is_native = self.form.is_native
        if len(data) != self.form.nbytes:
            raise ValueError(f"the layer needs {self.form.nbytes} bytes, but has {len(data)}")

    @classmethod
    def of(cls, weights: Weights) -> Memory:
        """In this CPU's layout."""
        (rows, depth), scales = weights.codes.shape, weights.group_scale
        small = not weights.group and bool((pair_sizes(weights.codes) <= SMALL_PAIR).all())
        header = Header(
            version=_VERSION,
            rows=rows,
            depth=depth,
            group=weights.group,
            bits=weights.bits,
            rotated=weights.rotated,
            activation=NUMBERED_ACTIVATIONS.index(weights.activation),
            group_scale_bytes=0 if scales is None else scales.itemsize,
            has_small_pairs=small,
            layout=layout_of(_native_dot(weights.group, weights.bits, small)),
        )
        form = _form(bytes(header))
        if form.grouped and scales is not None and weights.group_zero is not None:
            packed = form.grouped.pack(weights.codes, scales, weights.group_zero, form.group)
        else:
            packed = Panels.of(weights.codes.T, form.storage.format).data
        data = aligned(form.nbytes)
        data[:] = 0
        data[: sizeof(Header)] = np.frombuffer(bytes(header), np.uint8)
        memory, safe = cls(data), weights.safe_row_scale()
        memory._packed()[:] = packed.reshape(-1)
        for name in _VECTORS:
            memory.vector(name)[:] = (vars(weights) | {"safe_row_scale": safe})[name]
        final = Header.from_buffer(data.data)
        final.kind = short_digest(header)
        final.inputs = short_digest(repr((form.source, depth)).encode(), memory.for_source().data)
        final.digest[:] = hashlib.sha256(data.data).digest()
        return cls(data)

    def vector(self, name: str) -> Array:
        (format, length), form = _VECTORS[name], self.form
        return np.ndarray(getattr(form, length, 1), format.dtype, self.data, form.offsets[name])

    def for_source(self) -> Array:
        """What quantizing the rows reads: see `Source`."""
        offsets = self.form.offsets
        stop = offsets["safe_row_scale"] + F32.itemsize
        return self.data[offsets["balance"] : stop].view(np.float32)

    def matrix(self) -> Panels:
        form = self.form
        dtype = form.grouped.format if form.grouped else I8.dtype
        return Panels(
            (form.depth, form.rows), dtype, form.storage, self._packed(), group=form.group
        )

    def _packed(self) -> Array:
        return self.data[self.form.start : -_tail(self.form.storage.dot)]

    def weights(self) -> Weights:
        """A copy, in the form that depends on no CPU."""
        form = self.form
        rest: dict[str, Any] = {x: self.vector(x).copy() for x in _VECTORS if _VECTORS[x][1]}
        rest |= {"rotated": form.rotated, "activation": form.activation}
        if form.grouped is None:
            return Weights(self.matrix().plain().T.copy(), bits=form.bits, **rest)
        codes, scale, zero = form.grouped.unpack(self._packed(), form.rows, form.depth, form.group)
        rest |= {"bits": form.bits, "group": form.group}
        return Weights(codes, group_scale=scale, group_zero=zero, **rest)
