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
from lowgemm.model import small_sums
from lowgemm.model.epilogue import Source
from lowgemm.model.formats import BOOL, F16, F32, I7, I8, SMALL_PAIRS, SMALL_SUMS, Array, Format
from lowgemm.model.weights import (
    HADAMARD,
    NUMBERED_ACTIVATIONS,
    Treatment,
    Weights,
    is_valid_form,
    levels,
)

# Saved graphs hold these bytes, so any change to what they mean needs a new number.
_VERSION = 4
_PANELS_AT_ONCE = 16  # of grouped weights, so that packing takes little memory
_BY_SMALLNESS = (I8, SMALL_PAIRS, SMALL_SUMS)
_SCALE_TYPES = {x.itemsize: x for x in (F16, F32)}


class Header(Structure):
    _fields_ = (
        ("version", c_int64),
        ("rows", c_int64),
        ("depth", c_int64),
        ("group", c_int64),
        ("bits", c_int32),
        ("parts", c_int32),
        ("treatment", c_int32),
        ("activation", c_int32),
        ("group_scale_bytes", c_int32),
        ("has_offsets", c_int32),
        ("smallness", c_int32),  # its place in `_BY_SMALLNESS`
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


def _stored(bits: int, smallness: int) -> Format:
    return I7 if bits == 7 else _BY_SMALLNESS[smallness]


def _native_dot(group: int, bits: int, smallness: int) -> Dot:
    return grouped.dot(bits) if group else isa.packer(_stored(bits, smallness))[1]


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
    parts: int
    treatment: Treatment
    activation: str | None
    storage: panels.Storage
    grouped: GroupedLayout | None
    offsets: dict[str, int]  # of the vectors
    is_native: bool  # whether this CPU's kernels read its layout
    start: int  # of the packed weights
    part_bytes: int  # of those; each part is packed on its own
    nbytes: int

    @property
    def source(self) -> Source:
        group = self.group * (self.treatment == Treatment.GROUPS)
        return Source("quantizing", self.treatment == Treatment.ROTATION, levels(self.bits), group)


@functools.lru_cache(4096)  # a recorded graph asks on every call
def _form(raw: bytes) -> Form:
    h = Header.from_buffer_copy(raw.ljust(HEADER_BYTES, b"\0"))
    if h.version != _VERSION:
        raise ValueError(
            f"the layer's bytes have version {h.version}, but this lowgemm reads {_VERSION}"
        )
    if h.smallness not in range(len(_BY_SMALLNESS)):
        raise ValueError("the layer's header is damaged")
    native = _native_dot(h.group, h.bits, h.smallness)
    dots = (native, *(dot for each in isa.ALL for dot in each.dots if I8 in dot.takes))
    dot = next((x for x in dots if layout_of(x) == tuple(h.layout)), None)
    valid = is_valid_form(h.depth, h.bits, h.group, h.treatment, h.activation)
    valid = valid and h.rows >= 0 and h.parts > 0 and not h.rows % h.parts
    if dot is None or not valid or (h.group and h.group_scale_bytes not in _SCALE_TYPES):
        raise ValueError("the layer's header is damaged")
    layout, packed = None, panels.Storage(dot, I8).matrix_bytes(h.depth, h.rows // h.parts)
    if h.group:
        scale = _SCALE_TYPES[h.group_scale_bytes]
        layout = GroupedLayout(dot, grouped.format_of(h.bits, scale, h.group, bool(h.has_offsets)))
        packed = math.prod(layout.shape(h.rows // h.parts, h.depth, h.group))
    offsets, start = {}, HEADER_BYTES
    for name, (format, length) in _VECTORS.items():  # padded with zeros, as `Source` asks
        offsets[name], count = start, round_up(getattr(h, length), HADAMARD) if length else 1
        start += round_up(count * format.itemsize, CACHE_LINE)
    return Form(
        rows=h.rows,
        depth=h.depth,
        bits=h.bits,
        group=h.group,
        parts=h.parts,
        treatment=Treatment(h.treatment),
        activation=NUMBERED_ACTIVATIONS[h.activation],
        storage=panels.Storage(dot, _stored(h.bits, h.smallness)),
        grouped=layout,
        offsets=offsets,
        is_native=dot is native,
        start=start,
        part_bytes=packed,
        nbytes=start + h.parts * packed + _tail(dot),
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
        small = 0 if weights.group else _BY_SMALLNESS.index(small_sums.format_of(weights.codes))
        header = Header(
            version=_VERSION,
            rows=rows,
            depth=depth,
            group=weights.group,
            bits=weights.bits,
            parts=weights.parts,
            treatment=weights.treatment,
            activation=NUMBERED_ACTIVATIONS.index(weights.activation),
            group_scale_bytes=0 if scales is None else scales.itemsize,
            has_offsets=weights.group_offset is not None,
            smallness=small,
            layout=layout_of(_native_dot(weights.group, weights.bits, small)),
        )
        data = aligned(_form(bytes(header)).nbytes, make=np.zeros)
        data[: sizeof(Header)] = np.frombuffer(bytes(header), np.uint8)
        memory, safe, each = cls(data), weights.safe_row_scale(), rows // weights.parts
        for number, to in enumerate(memory._parts()):
            memory._pack(weights.rows(slice(number * each, (number + 1) * each)), to)
        for name in _VECTORS:
            memory.vector(name)[:] = (vars(weights) | {"safe_row_scale": safe})[name]
        final, source = Header.from_buffer(data.data), memory.form.source
        final.kind = short_digest(header)
        final.inputs = short_digest(repr((source, depth)).encode(), memory.for_source().data)
        final.digest[:] = hashlib.sha256(data.data).digest()
        return cls(data)

    def _pack(self, weights: Weights, to: Array) -> None:
        if not (layout := self.form.grouped):
            Panels.of(weights.codes.T, self.form.storage.format, to)
            return
        panels = to.reshape(layout.shape(len(weights.codes), self.form.depth, weights.group))
        for first in range(0, len(panels), _PANELS_AT_ONCE):
            start, stop = (x * layout.columns for x in (first, first + _PANELS_AT_ONCE))
            some: Any = weights.rows(slice(start, stop))
            zero = some.group_offset if layout.scales.has_offsets else some.group_zero
            packed = layout.pack(some.codes, some.group_scale, zero, some.group)
            panels[first : first + _PANELS_AT_ONCE] = packed

    def vector(self, name: str) -> Array:
        (format, length), form = _VECTORS[name], self.form
        return np.ndarray(getattr(form, length, 1), format.dtype, self.data, form.offsets[name])

    def for_source(self) -> Array:
        """What quantizing the rows reads: see `Source`."""
        offsets = self.form.offsets
        stop = offsets["safe_row_scale"] + F32.itemsize
        return self.data[offsets["balance"] : stop].view(np.float32)

    def matrix(self, part: int = 0) -> Panels:
        form = self.form
        dtype = form.grouped.format if form.grouped else I8.dtype
        shape = form.depth, form.rows // form.parts
        return Panels(shape, dtype, form.storage, self._parts()[part], group=form.group)

    def _parts(self) -> Array:
        packed = self.data[self.form.start : -_tail(self.form.storage.dot)]
        return packed.reshape(self.form.parts, self.form.part_bytes)

    def weights(self, numbers: Array | None = None) -> Weights:
        """A copy, in the form that depends on no CPU. `numbers` picks rows, if it has one part."""
        form, each = self.form, self.form.rows // self.form.parts
        rows = np.arange(form.rows) if numbers is None else numbers
        rest: dict[str, Any] = {
            name: self.vector(name)[rows] if length == "rows" else self.vector(name).copy()
            for name, (_, length) in _VECTORS.items()
            if length
        }
        rest |= {"bits": form.bits, "parts": form.parts, "activation": form.activation}
        rest |= {"rotated": form.source.rotated, "groups_inputs": bool(form.source.group)}
        if not (layout := form.grouped):
            parts = [
                self.matrix(i).columns(rows[:each] if numbers is None else rows)
                for i in range(form.parts)
            ]
            return Weights(np.concatenate(parts) if parts[1:] else parts[0], **rest)
        panels, *sizes = layout.shape(each, form.depth, form.group)
        places = rows + rows // max(each, 1) * (panels * layout.columns - each)  # past the padding
        storage = self._parts().reshape(form.parts * panels, *sizes)
        codes, scale, zero = layout.unpack(storage, places, form.depth, form.group)
        rest["group_offset" if layout.scales.has_offsets else "group_zero"] = zero
        return Weights(codes, group=form.group, group_scale=scale, **rest)
