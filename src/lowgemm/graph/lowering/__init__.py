"""From steps to jobs. No code depends on a symbolic size, so a new size compiles nothing."""

from lowgemm.graph.lowering import attention, maps, products
from lowgemm.graph.lowering.job import Job, Lowering
from lowgemm.graph.steps import Attention, Map, Product, Step

__all__ = ["Job", "Lowering", "lower"]


def lower(context: Lowering, step: Step) -> Job:
    if isinstance(step, Map):
        return maps.lower(context, step)
    if isinstance(step, Product):
        return products.lower(context, step)
    assert isinstance(step, Attention)
    return attention.lower(context, step)
