"""Quantize rows once for layers that share them: Q, K and V, or a gate and its partner."""

from __future__ import annotations

from dataclasses import replace

from lowgemm.graph.passes.uses import memory_of
from lowgemm.graph.steps import Graph, Product, Step

_FARTHEST = 16  # steps, over which a product is moved up


def merge(graph: Graph) -> None:
    """Such products become neighbours in one series, whose threads keep their quantized rows."""
    steps: list[Step] = []
    for step in graph.steps:
        place = None
        if isinstance(step, Product) and step.quantizing and step.fuses:
            place = _partner(steps, step)
        if place is None:
            steps.append(step)
            continue
        partner = steps[place]
        assert isinstance(step, Product) and isinstance(partner, Product)  # noqa: PT018
        assert step.quantizing and partner.quantizing  # noqa: PT018
        graph.checks.append((step.quantizing.inputs_now, partner.quantizing.inputs_now))
        series = partner.series or len(steps)
        steps[place : place + 1] = [replace(x, series=series) for x in (partner, step)]
    graph.steps = steps


def _partner(steps: list[Step], product: Product) -> int | None:
    """The place of the last product with the same rows, if this one can move up to it."""
    read, written = ({memory_of(x) for x in views} for views in (product.reads, product.writes))
    for place in reversed(range(max(len(steps) - _FARTHEST, 0), len(steps))):
        step = steps[place]
        if isinstance(step, Product) and step.fuses and _rows(step) == _rows(product):
            return None if memory_of(step.out) is memory_of(product.a) else place
        overwrites = any(memory_of(x) in read | written for x in step.writes)
        if overwrites or any(memory_of(x) in written for x in step.reads):
            break
    return None


def _rows(product: Product) -> object:
    """All that its quantized rows depend on."""
    return (
        product.a,
        product.quantizing and product.quantizing.inputs,
        product.b.format,
        product.packing,
    )
