"""Normalisation and reductions. Each is one step, whose passes find their row in cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowgemm.graph.expressions import Expr, read, store
from lowgemm.graph.steps import Graph, Map
from lowgemm.graph.views import View
from lowgemm.model.formats import F32, F64
from lowgemm.model.symbolic import Size

_LONG = 1 << 16  # from this many terms, a sum in float32 would lose digits


def total(x: Expr, count: Size) -> Expr:
    is_long = x.format.is_float and (not isinstance(count, int) or count >= _LONG)
    return x.to(F64 if is_long else x.format).apply("sum").to(x.format)


def mean(x: Expr, count: Size) -> Expr:
    return total(x, count) / count


def count_of(x: View, axes: Sequence[int]) -> Size:
    return math.prod(x.shape[axis] for axis in axes)


def normalize(
    graph: Graph,
    out: View,
    x: View,
    axes: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
    centres: bool,
) -> None:
    """The weight and the bias broadcast against x."""
    count, value = count_of(x, axes), read(x)
    value = value - mean(value, count) if centres else value
    value *= (mean(value * value, count) + eps).apply("sqrt").inverse()
    if weight and bias:
        value = value.apply("fma", read(weight), read(bias))
    elif weight or bias:
        value = value * read(weight) if weight else value + read(bias)  # type: ignore[arg-type]
    graph.add(Map.of(x.shape, store(out, value), reduced=axes))


def softmax_of(x: Expr) -> Expr:
    weights = (x - x.apply("greatest")).apply("exp")
    return weights * weights.apply("sum").inverse()


def softmax(graph: Graph, out: View, x: View, axis: int) -> None:
    graph.add(Map.of(x.shape, store(out, softmax_of(read(x))), reduced=[axis]))


def batch_norm(
    graph: Graph,
    out: View,
    x: View,
    mean: View,
    variance: View,
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    """With channels on the second axis."""
    scale = (read(variance) + eps).apply("sqrt").inverse()
    scale = scale * read(weight) if weight else scale
    shift = (read(bias) if bias else scale.like(0)) - read(mean) * scale
    factors = [View.new(F32, mean.shape) for _ in range(2)]
    graph.add(Map.of(mean.shape, *map(store, factors, (scale, shift))))
    scale, shift = (read(each.insert(1, x.ndim - 2)) for each in factors)
    graph.compute(out, read(x) * scale + shift)
