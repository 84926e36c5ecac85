"""Pooling, padding, gathers and joins: steps that mostly find their elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowgemm.graph.expressions import Expr, number, read, store
from lowgemm.graph.steps import Graph, Map
from lowgemm.graph.views import Sizes, View
from lowgemm.model.formats import F32, I64
from lowgemm.model.symbolic import Size


def position(shape: Sizes, steps: dict[int, int], first: Size = 0) -> Expr:
    """`first`, plus each of those axes' index times its step."""
    strides = tuple(steps.get(axis, 0) for axis in range(len(shape)))
    return read(View.counting(shape, strides, first))


def _nearest_inside(
    x: View, places: Sequence[int | None], at: dict[int, Expr]
) -> tuple[Expr, Expr]:
    """The element nearest to those indices, and whether it is the one asked for."""
    clamped = {axis: index.max(0).min(x.shape[axis] - 1) for axis, index in at.items()}
    inside = functools.reduce(Expr.__and__, (clamped[axis].apply("equal", at[axis]) for axis in at))
    return read(x.permute(*places, *at), *clamped.values()), inside


def pad(graph: Graph, out: View, x: View, before: dict[int, Size], fill: float) -> None:
    at = {axis: position(out.shape, {axis: 1}, -size) for axis, size in before.items()}
    value, inside = _nearest_inside(x, [None if i in at else i for i in range(x.ndim)], at)
    graph.compute(out, inside.where(value, fill))


def pool(
    graph: Graph,
    out: View,
    x: View,
    window: Sizes,
    stride: Sequence[int],
    padding: Sequence[int],
    mean: bool,
    counts_padding: bool = True,
) -> None:
    """The mean or the greatest of each window on the last two axes. Each must meet the image."""
    shape, first = (*out.shape, *window), x.ndim - 2
    at = {
        first + i: position(shape, {first + i: stride[i], x.ndim + i: 1}, -padding[i])
        for i in range(2)
    }
    value, inside = _nearest_inside(x, [*range(first), *[None] * 4], at)
    if mean:
        count = window[0] * window[1] if counts_padding else inside.to(F32).apply("sum")
        value = inside.where(value, 0).apply("sum") / count
    else:  # the nearest element to the padding is in the same window
        value = value.apply("greatest")
    graph.add(Map.of(shape, store(out.insert(x.ndim, 2), value), reduced=(x.ndim, x.ndim + 1)))


def take(
    graph: Graph, out: View, x: View, axis: int, indices: Sequence[View], wraps: bool = False
) -> None:
    """The indices broadcast together, and their axes replace one of x's for each of them."""
    axes, after = range(axis, axis + len(indices)), x.ndim - axis - len(indices)
    places = [*range(axis), *[None] * (out.ndim - axis - after), *range(axes.stop, x.ndim)]
    numbers = [read(each.insert(each.ndim, after)).to(I64) for each in indices]
    if wraps:
        numbers = [
            (i < 0).where(i + number(x.shape[own]), i) for i, own in zip(numbers, axes, strict=True)
        ]
    graph.compute(out, read(x.permute(*places, *axes), *numbers))


def gather(graph: Graph, out: View, x: View, axis: int, index: View) -> None:
    places = [None if i == axis else i for i in range(x.ndim)]
    source = x.permute(*places, axis)
    graph.compute(
        out, read(source._replace(shape=(*out.shape, x.shape[axis])), read(index).to(I64))
    )


def scatter(graph: Graph, to: View, axis: int, index: View, values: View) -> None:
    """Part i of the values along that axis goes to part `index[i]`."""
    copy = graph.compute(View.new(values.format, values.shape), read(values))  # they may be in `to`
    target = to.permute(*[None if i == axis else i for i in range(to.ndim)], axis)
    numbers = read(index.insert(index.ndim, to.ndim - axis - 1)).to(I64)
    graph.add(Map.of(values.shape, store(target, read(copy), numbers)))


def join(graph: Graph, out: View, parts: Sequence[View], axis: int) -> None:
    """Two equal halves make one formula, which can be fused, as in a rotary embedding."""
    if len(parts) == 2 and parts[0][1:3] == parts[1][1:3] and axis == out.ndim - 1:
        halves = out.split(axis, (2, parts[0].shape[axis]))
        first, second = (read(x.insert(axis)) for x in parts)
        graph.compute(halves, (position(halves.shape, {axis: 1}) < 1).where(first, second))
        return
    start: Size = 0
    for part in parts:
        graph.compute(out.narrow(axis, start, part.shape[axis]), read(part))
        start += part.shape[axis]
