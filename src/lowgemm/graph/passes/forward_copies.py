"""Let products and attention read what a copy would, such as the keys that heads share."""

from __future__ import annotations

from dataclasses import replace

from lowgemm.cpu.abi import INNER
from lowgemm.graph.passes.uses import Uses, memory_of
from lowgemm.graph.steps import Attention, Graph, Map, Product
from lowgemm.graph.tracing import Split, trace

_OPERANDS = {Attention: ("q", "k", "v", "mask"), Product: ("a", "b")}


def forward_copies(graph: Graph) -> None:
    uses = Uses(graph)
    for number, step in enumerate(graph.steps):
        if isinstance(step, Attention | Product):
            for name in _OPERANDS[type(step)]:
                step = _forwarded(uses, number, step, name) or step
            uses.put(number, step)
    uses.finish()


def _forwarded(
    uses: Uses, number: int, step: Attention | Product, name: str
) -> Attention | Product | None:
    view = getattr(step, name)
    if view is None or not uses.is_temporary(view.buffer):
        return None
    [earlier] = uses.writers[view.buffer]
    copy = uses.steps[earlier]
    if not (
        isinstance(copy, Map)
        and (source := copy.copied)
        and uses.can_move([source], earlier, number)
    ):
        return None
    traced = trace(view, copy.writes[0], [source])
    if isinstance(traced, Split):
        can_split = isinstance(step, Attention) and traced.axis < view.ndim - 2 < INNER - 1
        return _forwarded(uses, number, step.split(*traced), name) if can_split else None  # type: ignore[union-attr]
    if not traced or memory_of(source) is memory_of(step.out):
        return None
    keeps_rows = all(traced[0].is_contiguous(i) or not view.is_contiguous(i) for i in (-1, -2))
    return replace(step, **{name: traced[0]}) if keeps_rows else None  # type: ignore[arg-type]
