"""Following a view back through the step that wrote its buffer. Every fusion rests on this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowgemm.graph.views import Axis, Sizes, View, shared_axes
from lowgemm.model.symbolic import Size, at_most, exact_quotient


class Split(NamedTuple):
    """An axis that covers several of the writer's, and must first be cut to match."""

    axis: int
    sizes: Sizes


def trace(read: View, written: View, sources: Sequence[View]) -> list[View] | Split | None:
    """Each source, with the axes of `read`, at the places where those elements were written.

    Sources start with the axes of `written`; any later ones are kept. None unless each element of
    `read` is proved to be one of `written`.
    """
    order = storage_order(written)
    if order is None or read.format != written.format:
        return None
    axes = shared_axes([written, *sources], order)
    start = _places(read.offset - written.offset, axes)
    if start is None:
        return None
    last, moves = list(start), []
    for size, stride in read.axes:
        move: list[Size] | None = [0] * len(axes) if size == 1 else _places(stride, axes)
        if move is None:
            return None
        last = [place + (size - 1) * step for place, step in zip(last, move, strict=True)]
        moves.append(move)
    if not all(at_most(place + 1, axis.size) for place, axis in zip(last, axes, strict=True)):
        return _split(read, moves, axes)

    def traced(number: int, source: View) -> View:
        def distance(places: Sequence[Size]) -> Size:
            return sum(x * axis.strides[number] for x, axis in zip(places, axes, strict=True))

        own = [*zip(read.shape, map(distance, moves), strict=True), *source.axes[written.ndim :]]
        return source.with_axes(own)._replace(offset=source.offset + distance(start))

    return [traced(number, source) for number, source in enumerate(sources, 1)]


def _split(read: View, moves: list[list[Size]], axes: Sequence[Axis]) -> Split | None:
    for number, (size, move) in enumerate(zip(read.shape, moves, strict=True)):
        for axis, step in zip(axes, move, strict=True):
            inner = exact_quotient(axis.size, step) or 1
            if inner != 1 and (outer := exact_quotient(size, inner) or 1) != 1:
                return Split(number, (outer, inner))
    return None


def storage_order(view: View) -> list[int] | None:
    """The axes along which it moves, outermost first, if it has no gaps."""
    left = [i for i, (size, stride) in enumerate(view.axes) if size != 1 and stride]
    order: list[int] = []
    stride: Size = view.format.itemsize
    while left:
        found = next((i for i in left if view.strides[i] == stride), None)
        if found is None:
            return None
        left.remove(found)
        order.insert(0, found)
        stride *= view.shape[found]
    return order


def _places(distance: Size, axes: Sequence[Axis]) -> list[Size] | None:
    """How far along each axis a distance in the written view goes."""
    places: list[Size] = []
    for stride in (axis.strides[0] for axis in axes):
        whole = (
            distance // stride if isinstance(distance, int) and isinstance(stride, int) else None
        )
        places.append(exact_quotient(distance, stride) or 0 if whole is None else whole)
        distance -= places[-1] * stride
    return places if distance == 0 and all(at_most(0, x) for x in places) else None
