"""Memory, and arrays in it. Strides and offsets are in bytes, and any size may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.model.formats import I64, Array, Format, of
from lowgemm.model.symbolic import Size, less, symbol

Sizes = tuple[Size, ...]


@dataclass(eq=False)
class Buffer:
    """The memory of an input, of a constant, or else of the graph itself."""

    input: int | None = None
    constant: Array | None = None
    whole: View | None = None  # of the graph's own: all its elements, with no gaps

    @property
    def nbytes(self) -> Size:
        assert self.whole
        return math.prod(self.whole.shape) * self.whole.format.itemsize


# Its elements are their own addresses. So its views are ranges, or numbers that a call supplies.
COUNTING = Buffer()


class View(NamedTuple):
    buffer: Buffer
    format: Format
    shape: Sizes
    strides: Sizes
    offset: Size = 0

    @classmethod
    def new(cls, format: Format, shape: Sequence[Size], strides: Sizes | None = None) -> View:
        """In a buffer of its own."""
        buffer = Buffer()
        buffer.whole = cls(buffer, format, tuple(shape), strides or dense(shape, format.itemsize))
        return buffer.whole

    @classmethod
    def of_input(cls, number: int, format: Format, ndim: int) -> View:
        """Of any shape and strides."""
        shape, strides = ([symbol(x, number, i) for i in range(ndim)] for x in ("shape", "stride"))
        return cls(Buffer(input=number), format, tuple(shape), tuple(strides))

    @classmethod
    def of_constant(cls, array: Array) -> View:
        return cls(Buffer(constant=array), of(array), array.shape, array.strides)

    @classmethod
    def counting(cls, shape: Sizes = (), strides: Sizes = (), first: Size = 0) -> View:
        return cls(COUNTING, I64, shape, strides, first)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> list[tuple[Size, Size]]:
        return list(zip(self.shape, self.strides, strict=True))

    def with_axes(self, axes: Iterable[tuple[Size, Size]]) -> View:
        shape, strides = tuple(zip(*axes, strict=True)) or ((), ())
        return View(self.buffer, self.format, shape, strides, self.offset)

    def is_contiguous(self, axis: int = -1) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.format.itemsize

    def permute(self, *order: int | None) -> View:
        """None makes a new axis."""
        return self.with_axes((1, 0) if i is None else self.axes[i] for i in order)

    def insert(self, axis: int, count: int = 1) -> View:
        return self.with_axes([*self.axes[:axis], *[(1, 0)] * count, *self.axes[axis:]])

    def narrow(self, axis: int, start: Size, size: Size, step: int = 1) -> View:
        axes = self.axes
        axes[axis] = size, self.strides[axis] * step
        return self.with_axes(axes)._replace(offset=self.offset + start * self.strides[axis])

    def split(self, axis: int, sizes: Sequence[Size]) -> View:
        pieces = zip(sizes, dense(sizes, self.strides[axis]), strict=True)
        return self.with_axes([*self.axes[:axis], *pieces, *self.axes[axis + 1 :]])

    def broadcast(self, shape: Sizes, kept: int = 0) -> View:
        """All but its last `kept` axes. Sizes that differ in form may be equal, or one may be 1."""
        if self.shape == shape and not kept:
            return self._replace(strides=tuple(0 if size == 1 else x for size, x in self.axes))
        own = self.insert(0, len(shape) + kept - self.ndim).axes
        axes = [
            (size, 0 if size == 1 else stride if own_size == size else stride * less(1, own_size))
            for size, (own_size, stride) in zip(shape, own, strict=False)
        ]
        return self.with_axes(axes + own[len(shape) :])


def dense(shape: Sequence[Size], unit: Size) -> Sizes:
    return tuple(math.prod(shape[axis + 1 :], start=unit) for axis in range(len(shape)))


class Axis(NamedTuple):
    """One that several views share."""

    size: Size
    strides: Sizes


def shared_axes(views: Sequence[View], numbers: Iterable[int]) -> list[Axis]:
    """Those axes, outermost first, as few as can be: with none of size 1, and neighbours joined."""
    joined: list[Axis] = []
    for number in numbers:
        axis = Axis(views[0].shape[number], tuple(x.strides[number] for x in views))
        if joined and joined[-1].strides == tuple(x * axis.size for x in axis.strides):
            joined[-1] = axis._replace(size=joined[-1].size * axis.size)
        elif axis.size != 1:
            joined.append(axis)
    return joined
