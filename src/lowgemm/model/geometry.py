"""Broadcasting the arrays of a call against each other, from their shapes and strides alone."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowgemm.model import formats
from lowgemm.model.formats import DType, Format

Shape = tuple[int, ...]

MAX_DIMENSIONS = 32


class Slot(enum.IntEnum):
    """The arrays of a call, in order. An output stage's own follow from `PARAMETERS` on."""

    A = 0
    B = 1
    OUT = 2
    A_ZERO = 3
    B_ZERO = 4
    BIAS = 5
    PARAMETERS = 6


OF_A, OF_B = (Slot.A, Slot.A_ZERO), (Slot.B, Slot.B_ZERO)


class Parts(NamedTuple):
    """How the columns are dealt out to the matrices of a batch: in blocks, or in turn."""

    size: int
    interleaved: bool


class Shaped:
    """An array without its values: enough to check and to plan with. Strides are in bytes."""

    parts = Parts(1, interleaved=False)  # of the product whose A it is

    def __init__(self, shape: Sequence[int], dtype: Any, strides: Shape | None = None) -> None:
        self.shape, self.ndim, self.dtype = tuple(shape), len(shape), dtype
        if strides is None:
            size = formats.of(self).itemsize
            strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(self.ndim))
        self.strides = strides

    @property
    def mT(self) -> Shaped:
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return Shaped(shape, self.dtype, strides)


class Step(enum.IntEnum):
    """How an array's address moves along one axis."""

    NONE = 0  # a parameter with one value for the whole axis
    UNIT = 1
    STRIDED = 2
    SHORTER = 3  # in an operand that is strided both ways, the axis with the shorter stride


class Layout(NamedTuple):
    """The format and storage order of one array's last two axes."""

    format: Format
    down: Step  # from one row to the next
    across: Step  # from one column to the next

    @property
    def dtype(self) -> DType:
        return self.format.dtype

    def transposed(self) -> Layout:
        return Layout(self.format, self.across, self.down)


class Strides(NamedTuple):
    """Of one array along the axes of a call. They are in bytes, and zero on axes of size 1."""

    format: Format
    batch: Shape
    down: int
    across: int


class Geometry(NamedTuple):
    """`cpu/runtime/describe.py` works out the same, natively, to recognise a kind of call."""

    m: int
    n: int
    k: int
    batch: Shape
    slots: tuple[Strides | None, ...]

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> Geometry:
        """The arrays are by `Slot`, with None for those that are absent, and must fit together."""
        a, b = arrays[:2]
        has_rows, has_columns, batch = a.ndim > 1, b.ndim > 1, batch_shape(a.shape, b.shape)

        def broadcast(slot: int, array: Any) -> Strides:
            format = formats.of(array)
            strides = getattr(array, "strides", None)
            if strides is None:  # torch counts elements
                strides = [stride * format.itemsize for stride in array.stride()]
            own = [x * (size != 1) for size, x in zip(array.shape, strides, strict=True)]
            across = own.pop() if own and (has_columns or slot in OF_A) else 0
            down = own.pop() if own and (has_rows or slot in OF_B) else 0
            return Strides(format, (*[0] * (len(batch) - len(own)), *own), down, across)

        slots = tuple(None if x is None else broadcast(slot, x) for slot, x in enumerate(arrays))
        m, n = a.shape[-2] if has_rows else 1, b.shape[-1] if has_columns else 1
        geometry = cls(m, n, a.shape[-1], batch, slots)._folded()
        return geometry.split(a.parts) if isinstance(a, Shaped) and a.parts.size > 1 else geometry

    def split(self, parts: Parts) -> Geometry:
        """With the parts as one more batch axis, whose strides no plan depends on."""

        def cut(slot: int, x: Strides) -> Strides:
            factor = parts.size if parts.interleaved and slot != Slot.A else 1
            return x._replace(batch=(*x.batch, 0), across=x.across * factor)

        slots = tuple(x and cut(slot, x) for slot, x in enumerate(self.slots))
        return self._replace(n=self.n // parts.size, batch=(*self.batch, parts.size), slots=slots)

    def _folded(self) -> Geometry:
        """With trailing batch axes that share one B as more rows, where every stride allows."""
        if not self.batch:
            return self
        size, slots = self.batch[-1], list(self.slots)
        for slot, x in enumerate(self.slots):
            if x is None:
                continue
            stride, adopts = x.batch[-1], self.m == 1 and slot not in OF_B
            if size != 1 and not adopts and stride != (0 if slot in OF_B else self.m * x.down):
                return self
            slots[slot] = x._replace(batch=x.batch[:-1], down=stride if adopts else x.down)
        return Geometry(self.m * size, self.n, self.k, self.batch[:-1], tuple(slots))._folded()

    def layout(self, slot: int) -> Layout | None:
        if (x := self.slots[slot]) is None:
            return None

        def step(stride: int, size: int) -> Step:
            if slot > Slot.OUT and not stride:
                return Step.NONE
            unit = stride == x.format.itemsize or (slot <= Slot.OUT and size <= 1)
            return Step.UNIT if unit else Step.STRIDED

        down = step(x.down, self.k if slot == Slot.B else self.m)
        across = step(x.across, self.k if slot == Slot.A else self.n)
        if slot < Slot.OUT and down == across == Step.STRIDED:
            shorter = (Step.SHORTER, Step.STRIDED)
            down, across = shorter if abs(x.down) < abs(x.across) else shorter[::-1]
        return Layout(x.format, down, across)


def batch_shape(a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} do not broadcast together") from None


def result_shape(a: Shape, b: Shape) -> Shape:
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(f"a of shape {a} has K = {a[-1]}, but b of shape {b} has K = {depth}")
    return (*batch_shape(a, b), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
