"""The stream method for a dot that makes int16 sums, where widening them is a third of the work.

The dot takes rows as unsigned bytes, each a code plus the middle of their range. Sums of several
steps then overflow int16, but those of the codes alone do not. So they may wrap, as long as they
start from minus the middle times their weights. Those starts are worked out for each chunk of B.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from lowgemm.cpu.codegen import Address, Function, Routine, Value, Variable
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.methods.schedule import ceil_div
from lowgemm.cpu.methods.stream import StreamDriver, Streaming
from lowgemm.cpu.methods.tile import Onward, Tile, word_speed
from lowgemm.model.formats import I7, I8, I16, I32, SMALL_SUMS, U8
from lowgemm.model.problem import Problem
from lowgemm.model.small_sums import SUMMED_STEPS

# By how the weights are stored. At 7 bits, any eight products fit: 8 * 63 * 64 < 2**15.
_STEPS = {SMALL_SUMS: SUMMED_STEPS, I7: 4}
ROWS = 6  # 12 sums, 2 vectors of B, a broadcast of A and a product take all 16 registers


def _column_bytes[Size: (int, Value)](dot: Dot, steps: int, depth: Size) -> Size:
    """Of one column's starts: two int16 for each run of steps, and for each step left over."""
    return (depth // (steps * dot.group) + steps) * I32.itemsize


@dataclass(frozen=True)
class Starts(Routine):
    """For one panel. They are laid out as its groups are."""

    dot: Dot
    steps: int
    middle: int

    def emit(self, f: Function, panel: Address, vectors: Value, depth: Value, to: Address) -> None:
        dot, place = self.dot, f.variable(to)
        middle, run = f.constant(self.middle, U8, dot.elements), self.steps * dot.group
        whole = depth - depth % run
        for width in f.switch(vectors, range(1, dot.vectors + 1)):
            for first, stop, steps in ((0, whole, self.steps), (whole, depth, 1)):
                with f.loop(first, stop, steps * dot.group) as k:
                    for v in range(width):
                        start = panel + k * (width * dot.lanes) + v * dot.elements
                        groups = (start + n * width * dot.elements for n in range(steps))
                        words = (
                            dot.narrow_step(f, middle, f.load(x, I8, dot.elements)) for x in groups
                        )
                        f.store(place + v * dot.elements, -functools.reduce(Value.__add__, words))
                    place.set(place + width * dot.elements)


@dataclass(frozen=True)
class CentredTile(Tile):
    """Its `column_sums` are the panel's starts."""

    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        dot, width, place = self.dot, len(accs[0]), f.variable(t.column_sums)

        def starts(_: list[Value]) -> list[Value]:
            first = place.get()
            place.set(first + width * dot.elements)
            by_column = [f.load(first + v * dot.elements, I16, 2 * dot.lanes) for v in range(width)]
            return by_column * height

        whole = t.depth - t.depth % (self.steps * dot.group)
        self.sum_in_words(
            f, t, onward, accs, self.runs(f, onward, width, 0, whole, self.steps), starts
        )
        with f.when(whole < t.depth):
            self.sum_in_words(
                f, t, onward, accs, self.runs(f, onward, width, whole, t.depth, 1), starts
            )


@dataclass(frozen=True)
class CentredDriver(StreamDriver):
    find_starts: Starts

    def prepare_chunk(self, task: Task, b: Value, first: Value) -> None:
        for column, vectors in self.panels_of_chunk(task, first):
            task.f.run(
                self.find_starts,
                panel=self.panel(task, b, column),
                vectors=vectors,
                depth=task.k,
                to=self.starts(task, None, column - first),
            )

    def starts(self, task: Task, patch: Patch | None, place_in_chunk: Value) -> Value:
        each = _column_bytes(self.dot, self.find_starts.steps, task.k)
        first: Value = task.for_method + place_in_chunk * each
        return first


class CentredStreaming(Streaming):
    method = "centred"
    sources = ("quantizing",)

    def __init__(self, isa: Isa, dot: Dot) -> None:
        super().__init__(isa, replace(dot, rows=ROWS))

    @staticmethod
    def suits(each: Isa, dot: Dot) -> bool:
        return bool(dot.b_values) and Streaming.suits(each, dot)

    def layout_refusal(self, problem: Problem) -> str | None:
        is_small = problem.stored in _STEPS and not problem.b.format.scales
        return super().layout_refusal(problem) if is_small else "needs a layer with small sums"

    def steps(self, problem: Problem) -> int:
        assert problem.stored
        return _STEPS[problem.stored]

    def speed(self, problem: Problem) -> float:
        """Finding the starts takes about as long as a row and a half."""
        steps, rows = self.steps(problem), max(problem.m, 1)
        return word_speed(steps, has_starts=True) * rows / (rows + 1.5)

    def own_bytes(self, problem: Problem, rows: int) -> int:
        columns = ceil_div(self.chunk(problem), self.dot.columns) * self.dot.columns
        return columns * _column_bytes(self.dot, self.steps(problem), problem.k)

    def driver(self, problem: Problem) -> StreamDriver:
        plain = super().driver(problem)
        tile: dict[str, Any] = vars(plain.tile) | {"folds": False, "panels": 1}
        fields: dict[str, Any] = vars(plain) | {"tile": CentredTile(**tile)}
        starts = Starts(self.target, self.dot, self.steps(problem), middle=plain.a_offset)
        return CentredDriver(**fields, find_starts=starts)
