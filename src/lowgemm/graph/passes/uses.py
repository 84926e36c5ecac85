"""Who reads and writes each buffer, kept up to date while a pass replaces steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from lowgemm.graph.steps import Graph, Step
from lowgemm.graph.views import Buffer, View

_INPUTS = Buffer()


def memory_of(view: View) -> Buffer:
    """Any two inputs may share their memory, so all count as one."""
    return view.buffer if view.buffer.input is None else _INPUTS


class Uses:
    """Steps keep their numbers: one that is dropped leaves None."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.results = graph, {x.buffer for x in graph.results}
        self.steps: list[Step | None] = [None] * len(graph.steps)
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        self.writers: defaultdict[Buffer, set[int]] = defaultdict(set)
        for number, step in enumerate(graph.steps):
            self.put(number, step)

    def put(self, number: int, step: Step | None) -> None:
        for each, note in ((self.steps[number], set.discard), (step, set.add)):
            for users, views in (
                ((self.readers, each.reads), (self.writers, each.writes)) if each else ()
            ):
                for view in views:
                    note(users[memory_of(view)], number)
        self.steps[number] = step

    def finish(self) -> None:
        self.graph.steps = [step for step in self.steps if step]

    def is_temporary(self, buffer: Buffer) -> bool:
        """Whether it is the graph's own, is no result, and has one writer."""
        return bool(buffer.whole) and buffer not in self.results and len(self.writers[buffer]) == 1

    def can_move(self, views: Iterable[View], start: int, stop: int) -> bool:
        """Whether no step between those two writes what the views hold."""
        return not any(start < i < stop for x in views for i in self.writers[memory_of(x)])


def overlaps(reads: Iterable[View], write: View) -> bool:
    """Whether a step might read an element after it has written it."""
    return any(memory_of(x) is memory_of(write) and x != write for x in reads)
