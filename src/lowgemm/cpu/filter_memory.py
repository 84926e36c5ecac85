"""A convolution layer as one array of bytes, as `layer_memory.py` has a linear one."""

from __future__ import annotations

import functools
import hashlib
import math
from ctypes import Structure, c_int32, c_int64, c_uint8, sizeof
from typing import NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.layer_memory import check_bytes, layout_of, short_digest
from lowgemm.cpu.operands.packed import Panels, aligned
from lowgemm.cpu.operands.panels import Storage, round_up
from lowgemm.model.filter_weights import FilterForm, FilterWeights
from lowgemm.model.formats import F32, I7, SMALL_PAIRS, SMALL_QUADS, Array
from lowgemm.model.small_sums import MOST_ALIKE, alike_sums
from lowgemm.model.windows import is_depthwise, is_first_layer


class Header(Structure):
    _fields_ = (
        ("form", c_int64 * 16),
        ("layout", c_int32 * 6),
        ("has_small_quads", c_int64),
        ("kind", c_int64),  # a digest of the fields above
        ("digest", c_uint8 * 32),
    )


HEADER_BYTES = round_up(sizeof(Header), CACHE_LINE)


class Places(NamedTuple):
    """Where each part starts."""

    form: FilterForm
    storage: Storage | None  # None for a plain matrix, whose packing depends on the call
    is_native: bool
    scale: int
    bias: int
    filters: int
    part_stride: int
    nbytes: int


def _storage(form: FilterForm, has_small_quads: bool) -> Storage:
    small = SMALL_QUADS if has_small_quads else SMALL_PAIRS
    return Storage.of({7: I7, 8: small}.get(form.bits, form.format))


@functools.lru_cache(4096)
def _places(raw: bytes) -> Places:
    header = Header.from_buffer_copy(raw.ljust(HEADER_BYTES, b"\0"))
    form = FilterForm.from_numbers(list(header.form))
    native, (count, *window) = _storage(form, header.has_small_quads), form.shape
    dots = (native.dot, *(dot for each in isa.ALL for dot in each.dots if form.format in dot.takes))
    if (dot := next((x for x in dots if layout_of(x) == tuple(header.layout)), None)) is None:
        raise ValueError("the layer's header is damaged")
    storage, vector = native._replace(dot=dot), round_up(count * F32.itemsize, CACHE_LINE)
    is_plain = is_first_layer(form.shape) or is_depthwise(form.shape, form.groups)
    part = storage.matrix_bytes(math.prod(window), count // form.groups)
    if is_plain:
        kept, body = None, math.prod(form.shape) * form.format.itemsize
    else:
        kept, body = storage, part * form.groups + dot.overrun
    scale, bias, filters = (HEADER_BYTES + i * vector for i in range(3))
    return Places(form, kept, dot is native.dot, scale, bias, filters, part, filters + body)


class FilterMemory:
    def __init__(self, data: Array) -> None:
        self.data, self.header = data, check_bytes(data, HEADER_BYTES)
        self.places = _places(self.header)
        self.form, self.is_native = self.places.form, self.places.is_native
        if len(data) != self.places.nbytes:
            raise ValueError(f"the layer needs {self.places.nbytes} bytes, but has {len(data)}")

    @classmethod
    def of(cls, weights: FilterWeights) -> FilterMemory:
        """In this CPU's layout."""
        form, columns = weights.form, weights.codes.reshape(len(weights.codes), -1).T
        is_small = form.bits == 8 and bool(alike_sums(columns.T, 2).max() <= MOST_ALIKE)
        header = Header(tuple(form.numbers()), layout_of(_storage(form, is_small).dot), is_small)
        header.kind, places = short_digest(header), _places(bytes(header))
        body = columns
        if places.storage:
            body = Panels.of_parts(columns, form.groups, places.storage.format).data
        data = aligned(places.nbytes, make=np.zeros)
        parts = (np.frombuffer(bytes(header), np.uint8), weights.scale, weights.bias, body)
        for start, part in zip((0, places.scale, places.bias, places.filters), parts, strict=True):
            data[start : start + part.nbytes] = part.ravel().view(np.uint8)
        Header.from_buffer(data.data).digest[:] = hashlib.sha256(data.data).digest()
        return cls(data)

    def weights(self) -> FilterWeights:
        """A copy, in the form that depends on no CPU."""
        places, form = self.places, self.form
        shape, dtype = (math.prod(form.shape[1:]), form.shape[0]), form.format.dtype
        if places.storage:
            parts = np.ndarray(
                (form.groups, places.part_stride), np.uint8, self.data, places.filters
            )
            columns = Panels(shape, dtype, places.storage, parts).plain()
        else:
            columns = np.ndarray(shape, dtype, self.data, places.filters)
        scale, bias = (
            np.ndarray(shape[1], np.float32, self.data, x).copy()
            for x in (places.scale, places.bias)
        )
        return FilterWeights(form, np.array(columns.T, order="C").reshape(form.shape), scale, bias)
