"""Put a formula into the one that reads its result, which then never goes through memory."""

from __future__ import annotations

from dataclasses import replace

from lowgemm.cpu.abi import INNER, SLOTS
from lowgemm.graph import expressions
from lowgemm.graph.passes.uses import Uses, memory_of, overlaps
from lowgemm.graph.steps import Graph, Map
from lowgemm.graph.tracing import Split, trace
from lowgemm.graph.views import View

MOST_TERMS = 96
_FREE = ("constant", "read", "count", "store", "convert")
_CHEAP = (*_FREE, "add", "subtract", "multiply", "negate", "where", "less", "at_most", "equal")
_MOST_CHEAP_TERMS = 6


def inline_elementwise(graph: Graph) -> None:
    inline(graph, reductions=False)


def inline(graph: Graph, reductions: bool = True) -> None:
    """From the last step back, so that a formula's readers have already become one."""
    uses = Uses(graph)
    for number in reversed(range(len(uses.steps))):
        step = uses.steps[number]
        if not (
            isinstance(step, Map)
            and step.only_store
            and uses.is_temporary(buffer := step.writes[0].buffer)
        ):
            continue
        is_free = all(x.name in _FREE and not (x.name == "read" and x.args) for x in step.nodes)
        for later in (
            sorted(uses.readers[buffer]) if is_free or len(uses.readers[buffer]) == 1 else ()
        ):
            reader = uses.steps[later]
            if isinstance(reader, Map) and (reductions or not (step.reduced or reader.reduced)):
                if uses.can_move(step.reads, number, later) and (both := _joined(step, reader)):
                    uses.put(later, both)
        if not uses.readers[buffer]:
            uses.put(number, None)
    uses.finish()


def _joined(first: Map, second: Map) -> Map | None:
    written = first.writes[0]
    while read := next((x for x in second.reads if x.buffer is written.buffer), None):
        traced = read.ndim == len(second.shape) and trace(read, written, first.reads)
        if isinstance(traced, Split):
            second = second.split(*traced)
        elif isinstance(traced, list) and (both := _substituted(first, second, read, traced)):
            second = both
        else:
            return None
    fits = len(second.nodes) <= MOST_TERMS and len({*second.reads, *second.writes}) <= SLOTS
    # An element may be written where it was read, unless some other place reads it too.
    is_simple = second.only_store and not second.reduced
    shared = {memory_of(x) for x in second.reads} & {memory_of(x) for x in second.writes}
    is_safe = not shared or (is_simple and not overlaps(second.reads, second.writes[0]))
    if not (fits and is_safe and len(second.shape) <= INNER):
        return None
    return replace(second, names=first.names + second.names)


def _substituted(first: Map, second: Map, read: View, sources: list[View]) -> Map | None:
    repeats = [i for i, (size, stride) in enumerate(read.axes) if size != 1 and not stride]
    lanes = [
        i for i, size in enumerate(second.shape) if size != 1 and second.writes[0].is_contiguous(i)
    ]
    reduced = second.reduced
    if first.reduced:  # its one axis must become that along which its result is repeated
        own, *others = first.reduced
        if others or first.writes[0].strides[own] or len(repeats) != 1:
            return None
        [axis], reduced = repeats, tuple(repeats)
        if second.reduced not in ((), reduced) or second.shape[axis] != first.shape[own]:
            return None
        sources = [
            x._replace(strides=(*x.strides[:axis], old.strides[own], *x.strides[axis + 1 :]))
            for x, old in zip(sources, first.reads, strict=True)
        ]
    elif not set(repeats) <= {*lanes, *reduced}:  # it would be computed again for each repeat
        if len(first.nodes) > _MOST_CHEAP_TERMS or any(x.name not in _CHEAP for x in first.nodes):
            return None
    moving = [i for i in {*lanes, *reduced} if read.shape[i] != 1 and read.is_contiguous(i)]
    with_rows = filter(_has_rows, sources)
    if any(x.strides[i] and not x.is_contiguous(i) for x in with_rows for i in moving):
        return None  # a copy transposes much faster
    views = dict(zip(first.reads, sources, strict=True))
    [value] = expressions.with_views([expressions.as_stored(first.stores[0])], views.__getitem__)
    stores = expressions.rewrite(
        second.stores, lambda x: value if x.name == "read" and x.option == read else x
    )
    return replace(second, stores=stores, reduced=reduced)


def _has_rows(view: View) -> bool:
    return any(size != 1 and stride == view.format.itemsize for size, stride in view.axes)
