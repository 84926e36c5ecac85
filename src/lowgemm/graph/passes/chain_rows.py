"""Take blocks of rows through several steps while they are in cache.

Steps form a chain if each has the same rows, and a row of one needs only that row of the others.
"""

from __future__ import annotations

import math
from dataclasses import replace

from lowgemm.graph.steps import Graph, Map, Product, Step
from lowgemm.graph.views import Buffer, View, shared_axes
from lowgemm.model.symbolic import Size, at_most

_FEW_ROWS = 64  # which are in cache anyway
_MOST_WEIGHT_BYTES = 16 << 20  # every block of rows reads them, so they must stay in L3


def chain_rows(graph: Graph) -> None:
    steps, start = graph.steps, 0
    while start < len(steps):
        rows = _rows_of(steps[start])
        chain = _chain(steps, start, rows) if rows and not at_most(rows, _FEW_ROWS) else []
        weights = sum(
            math.prod(x.b.shape) * x.b.format.bits // 8 for x in chain if isinstance(x, Product)
        )
        if len(chain) > 1 and weights and at_most(weights, _MOST_WEIGHT_BYTES):
            steps[start : start + len(chain)] = [replace(x, chain=start + 1) for x in chain]
        start += max(len(chain), 1)


def _rows_of(step: Step) -> Size | None:
    """A chain starts at a layer, or at the norm before one."""
    if isinstance(step, Product) or (
        isinstance(step, Map) and step.reduced == (len(step.shape) - 1,)
    ):
        return math.prod(step.writes[0].shape[:-1])
    return None


def _chain(steps: list[Step], start: int, rows: Size) -> list[Step]:
    """Each step has its rows on its first axis."""
    chain: list[Step] = []
    written, whole_reads = set[Buffer](), set[Buffer]()
    for step in steps[start:]:
        if not (by_rows := _by_rows(step, rows)):
            break
        written.update(x.buffer for x in by_rows.writes)
        views = by_rows.reads + by_rows.writes
        whole_reads.update(x.buffer for x in views if not _has_own_rows(by_rows, x, rows))
        if written & whole_reads:
            break
        chain.append(by_rows)
    return chain


def _has_own_rows(step: Step, view: View, rows: Size) -> bool:
    """Whether row i lies in part i of a buffer of the graph's own."""
    if isinstance(step, Product) and view == step.b:
        return False
    return bool(view.buffer.whole) and view.strides[0] * rows == view.buffer.nbytes


def _by_rows(step: Step, rows: Size) -> Step | None:
    if isinstance(step, Product) and step.quantizing and step.fuses:
        views, leading = [step.out, step.a, *step.operands], range(step.out.ndim - 1)
    elif isinstance(step, Map) and step.only_store:
        views = step.writes + step.reads
        leading = range(min(step.reduced, default=len(step.shape) - 1))
    else:
        return None
    count = next(
        (i + 1 for i in reversed(leading) if math.prod(views[0].shape[: i + 1]) == rows), 0
    )
    axes = shared_axes(views, range(count))
    if len(axes) != 1:
        return None
    new = {
        x: x.with_axes([(rows, stride), *x.axes[count:]])
        for x, stride in zip(views, axes[0].strides, strict=True)
    }
    step = step.changed(lambda x: new.get(x, x))
    if isinstance(step, Map):
        return replace(
            step,
            shape=(rows, *step.shape[count:]),
            reduced=tuple(i - count + 1 for i in step.reduced),
        )
    return step
