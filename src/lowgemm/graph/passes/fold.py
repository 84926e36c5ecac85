"""Fold scales, biases and batch norms into one multiply-add for each result of a product.

The two factors are worked out on every call, by a small step. So an edit to a parameter counts at
once, however it was made.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lowgemm.graph import expressions
from lowgemm.graph.expressions import Expr, read, store
from lowgemm.graph.steps import Graph, Map, Product, Step
from lowgemm.graph.views import View
from lowgemm.model.formats import F32

_LEAST_OPERATIONS = 3


class _Affine(NamedTuple):
    """`sums * scale + shift`, after that many operations."""

    sums: Expr
    scale: Expr
    shift: Expr
    operations: int


def fold(graph: Graph) -> None:
    graph.steps = [
        new for x in graph.steps for new in (_folded(x) if isinstance(x, Product) else [x])
    ]


def _folded(product: Product) -> list[Step]:
    out, constant, affine = product.out, set[Expr](), dict[Expr, _Affine]()
    for x in (nodes := expressions.nodes([product.finish])):
        if (x.name == "read" and x.option.strides[-2] == 0 and out.shape[-2] != 1) or (
            x.name not in ("read", "given") and constant.issuperset(x.args)
        ):
            constant.add(x)
        elif _is_sums(x):
            affine[x] = _Affine(x, x.like(1), x.like(0), 0)
        elif x.name in ("add", "multiply") and any(
            y in affine and z in constant for y, z in (x.args, x.args[::-1])
        ):
            y, z = x.args if x.args[0] in affine else x.args[::-1]
            sums, scale, shift, operations = affine[y]
            factors = (scale, shift + z) if x.name == "add" else (z * scale, shift * z)
            affine[x] = _Affine(sums, *factors, operations + 1)
    last = max(affine, key=lambda x: affine[x].operations, default=None)
    if last is None or affine[last].operations < _LEAST_OPERATIONS or len(nodes) < 2:
        return [product]

    form = affine[last]
    views = expressions.views_in([form.scale, form.shift])
    shape = tuple(
        size if any(x.strides[i] for x in views) else 1 for i, size in enumerate(out.shape)
    )
    values = expressions.with_views([form.scale, form.shift], lambda x: x._replace(shape=shape))
    vectors = [View.new(F32, shape) for _ in values]
    small = Map.of(shape, *map(store, vectors, values))
    fused = form.sums.apply("fma", *(read(x.broadcast(out.shape)) for x in vectors))
    [finish] = expressions.rewrite([product.finish], lambda x: fused if x is last else x)
    folded = replace(product, finish=finish)
    if len(folded.operands) > len(product.operands):
        return [product]
    return [replace(small, names=("fold",)), folded]


def _is_sums(x: Expr) -> bool:
    is_converted = x.name == "convert" and x.args[0].name == "given" and not x.option
    return x.format == F32 and (x.name == "given" or is_converted)
