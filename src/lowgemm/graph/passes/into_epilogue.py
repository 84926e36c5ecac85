"""Move biases, activations, gates and residuals into the product whose result they take."""

from __future__ import annotations

from dataclasses import replace

from lowgemm.cpu.abi import SLOTS
from lowgemm.graph import expressions
from lowgemm.graph.passes.inline import MOST_TERMS
from lowgemm.graph.passes.uses import Uses, memory_of
from lowgemm.graph.steps import Graph, Map, Product
from lowgemm.graph.tracing import trace
from lowgemm.graph.views import COUNTING
from lowgemm.model.geometry import Slot


def into_epilogue(graph: Graph) -> None:
    """The product moves down to that step. Of two products, the later takes it."""
    uses = Uses(graph)
    for number, step in enumerate(uses.steps):
        if not (isinstance(step, Map) and step.only_store and not step.reduced):
            continue
        own = [
            x.buffer
            for x in step.reads
            if uses.is_temporary(x.buffer) and uses.readers[x.buffer] == {number}
        ]
        for earlier in sorted((i for x in own for i in uses.writers[x]), reverse=True):
            product = uses.steps[earlier]
            if (
                isinstance(product, Product)
                and product.fuses
                and uses.can_move(product.reads, earlier, number)
            ):
                if both := _joined(product, step):
                    uses.put(earlier, None)
                    uses.put(number, both)
                    break
    uses.finish()


def _joined(product: Product, step: Map) -> Product | None:
    [read, *twice] = [x for x in step.reads if x.buffer is product.out.buffer]
    others = [x for x in step.reads + step.writes if x != read]
    repeats = any(size != 1 and not stride for size, stride in read.axes)
    is_odd = any(x.buffer is COUNTING or x.ndim > len(step.shape) for x in [read, *others])
    if twice or repeats or is_odd:
        return None
    traced = trace(product.out, read, others)
    if not isinstance(traced, list) or any(x.strides[-1] and not x.is_contiguous() for x in traced):
        return None
    views = dict(zip(others, traced, strict=True))
    before = expressions.as_stored(expressions.store(product.out, product.finish))

    def moved(x: expressions.Expr) -> expressions.Expr:
        if x.name != "read":
            return x
        return before if x.option == read else replace(x, option=views[x.option])

    [finish] = expressions.rewrite([step.stores[0].args[0]], moved)
    both = replace(
        product, out=views[step.writes[0]], finish=finish, names=product.names + step.names
    )
    nodes = expressions.nodes([finish])
    restoring = len(both.quantizing.restoring) if both.quantizing else 0
    fits = len(nodes) <= MOST_TERMS and len(both.operands) + restoring <= SLOTS - Slot.PARAMETERS
    is_safe = all(memory_of(x) is not memory_of(both.out) for x in both.reads)
    # Wide integers and sines take many registers, and an epilogue has four vectors in flight.
    is_light = all(x.format.bits <= 32 and x.name not in ("sin", "cos") for x in nodes)
    return both if fits and is_safe and is_light and both.out.format.is_float else None
