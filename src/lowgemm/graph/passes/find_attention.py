"""Recognise attention that is written out as two products and a softmax, and store no scores."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowgemm.graph import expressions
from lowgemm.graph.expressions import Expr, read
from lowgemm.graph.passes.uses import Uses, memory_of
from lowgemm.graph.recipes import norms, products
from lowgemm.graph.steps import Graph, Map, Product, Step
from lowgemm.graph.views import View
from lowgemm.model.formats import F32

_MOST_WIDTH = 256  # of a head; wider ones spend their time in the products
_MOST_STEPS = 8  # that are searched for the first product


class _Scores(NamedTuple):
    """`product * scale + sum(terms)`, as made by the steps from number `first` on."""

    product: Product
    first: int
    scale: float = 1
    terms: tuple[Expr, ...] = ()


def find_attention(graph: Graph) -> None:
    """The steps that made the scores are left for `prune`."""
    uses, rest, masks = Uses(graph), replace(graph, steps=[]), dict[object, tuple[View, int]]()
    for number, step in enumerate(graph.steps):
        scores = _is_plain(step) and _softmax_before(uses, step.a)  # type: ignore[attr-defined]
        if not scores:
            rest.add(step)
            continue
        assert isinstance(step, Product)
        q, k, v = scores.product.a, scores.product.b, step.b
        sources = [q, k, *expressions.views_in(scores.terms)]
        is_narrow = all(isinstance(x.shape[-1], int) and x.shape[-1] <= _MOST_WIDTH for x in (q, v))
        changing = [x for x in sources if not uses.is_temporary(x.buffer)]
        is_apart = all(memory_of(x) is not memory_of(step.out) for x in changing)
        if not (is_narrow and is_apart and uses.can_move(changing, scores.first, number)):
            rest.add(step)
            continue
        mask, before = None, len(rest.steps)
        if scores.terms:  # the layers of a model mostly have the same
            key = expressions.formula(scores.terms, {x: x for x in sources})  # type: ignore[misc]
            if key not in masks or not uses.can_move(changing, masks[key][1], number):
                masks[key] = _total(rest, scores.terms, step.a), number
            mask = masks[key][0]
        scale = View.of_constant(np.array(scores.scale, np.float32))
        products.attention(rest, step.out, q, k.permute(*range(k.ndim - 2), -1, -2), v, scale, mask)
        rest.steps[before:] = [replace(x, names=("attention",)) for x in rest.steps[before:]]
    graph.steps = rest.steps


def _is_plain(step: Step | None) -> bool:
    """Whether it is a product of float32 matrices, and nothing more."""
    return (
        isinstance(step, Product)
        and not (step.packing or step.windows)
        and step.finish.name == "given"
        and step.a.format == step.b.format == step.out.format == F32
    )


def _writer(uses: Uses, view: View) -> tuple[int, Step | None]:
    """The step that wrote just that view, if no other reads it."""
    if uses.is_temporary(view.buffer) and len(uses.readers[view.buffer]) == 1:
        [number] = uses.writers[view.buffer]
        step = uses.steps[number]
        if step and [x.broadcast(x.shape) for x in step.writes] == [view.broadcast(view.shape)]:
            return number, step if view.format == F32 else None
    return 0, None


def _softmax_before(uses: Uses, weights: View) -> _Scores | None:
    step = _writer(uses, weights)[1]
    if isinstance(step, Map) and step.copied:
        return _softmax_before(uses, step.copied)
    if not (isinstance(step, Map) and step.reduced == (weights.ndim - 1,) and len(step.reads) == 1):
        return None
    values = [step.stores[0].args[0], norms.softmax_of(read(step.reads[0]))]
    own, expected = (expressions.formula([x], {step.reads[0]: 0}) for x in values)
    return _scores(uses, read(step.reads[0])) if own == expected else None


def _scores(uses: Uses, x: Expr, steps: int = _MOST_STEPS) -> _Scores | None:
    if x.name == "read" and not x.args and steps:
        number, step = _writer(uses, x.option)
        if _is_plain(step):
            return _Scores(step, number)  # type: ignore[arg-type]
        is_elementwise = isinstance(step, Map) and step.only_store and not step.reduced
        return _scores(uses, step.stores[0].args[0], steps - 1) if is_elementwise else None  # type: ignore[union-attr]
    if x.name not in ("add", "multiply", "divide"):
        return None
    for rest, other in (x.args, x.args[::-1])[: 1 if x.name == "divide" else 2]:
        if not (scores := _scores(uses, rest, steps)):
            continue
        if x.name == "add":
            is_apart = other.name == "read" and not other.args and other.option != rest.option
            return scores._replace(terms=(*scores.terms, other)) if is_apart else None
        if other.name == "constant" and not scores.terms and 1e-6 < float(other.option) < 1e6:
            factor = float(other.option) ** (-1 if x.name == "divide" else 1)
            return scores._replace(scale=scores.scale * factor)
    return None


def _total(graph: Graph, terms: tuple[Expr, ...], weights: View) -> View:
    if len(terms) == 1 and terms[0].option.format == F32:
        return terms[0].option  # type: ignore[no-any-return]
    return graph.compute(View.new(F32, weights.shape), functools.reduce(Expr.__add__, terms))
