"""The stream method for weights of any size, on a dot that makes int16 sums.

It is `centred` with the roles swapped. The rows are signed and small (see `small_rows.py`), and
each chunk of weights is copied as unsigned bytes. The pairs that the rows have set aside are then
multiplied by the weights as they are stored, with the dot that widens them.
"""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import sizeof
from dataclasses import dataclass, replace
from typing import Any

from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Value, Variable, shuffles
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods.centred_stream import ROWS
from lowgemm.cpu.methods.cost import COSTS
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.methods.stream import StreamDriver, Streaming
from lowgemm.cpu.methods.tile import Onward, Tile, store_sums
from lowgemm.cpu.operands import small_rows
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.small_rows import Listed, SetAside, third
from lowgemm.model.formats import I8, I16, I64, U8, U16
from lowgemm.model.problem import Problem
from lowgemm.model.small_sums import STEP, SUMMED_STEPS

_PANELS = 4  # that a pair is multiplied by at once
_LEAST_MC = 144  # rows that share a copy of the weights, even if they then come from L3
_DEEPEST = 1 << 14  # which bounds the scratch for the list
# Its time over that of `stream`, as measured on Zen 3 with normal rows: the least, what copying the
# weights adds for one row, and what the pairs add at a depth of one. A short row has more to set
# aside, as its greatest value, which sets the scale, stands out less.
_LEAST_TIME, _COPYING, _PAIRS = 0.8, 5, 28


@dataclass(frozen=True)
class CopyPanel(Routine):
    """From pairs of signed weights to quads of unsigned ones."""

    dot: Dot

    def emit(self, f: Function, panel: Address, vectors: Value, depth: Value, to: Address) -> None:
        last = (depth - 1) // 2  # past it, the rows are zero and any weights will do
        for width in f.switch(vectors, range(1, self.dot.vectors + 1)):
            columns = width * self.dot.lanes
            with f.loop(0, third(depth) * SUMMED_STEPS // 2, 2) as place:
                halves = [
                    f.load(panel + (place + i).min(last) * (2 * columns), U16, columns)
                    for i in range(2)
                ]
                quads = shuffles.interleave(halves, self.target.vector_bytes).view(U8)
                f.store(to + place * (2 * columns), quads ^ small_rows.MIDDLE)


@dataclass(frozen=True)
class SplitTile(Tile):
    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        length = third(t.depth)

        def runs() -> Iterator[list[Value]]:
            with f.loop(0, length, STEP) as k:
                self.prefetch(f, onward, k * SUMMED_STEPS)
                yield [k + length * n for n in range(SUMMED_STEPS)]

        def starts(ks: list[Value]) -> list[Value]:
            by_row = self.factors(f, t, height, ks[-1] + length)
            return [start.view(I16) for start in by_row for _ in accs[0]]

        self.sum_in_words(f, t, onward, accs, runs(), starts)


@dataclass(frozen=True)
class AddPairs(Routine):
    """Adds to a patch's sums the products of the pairs that its rows have set aside."""

    dot: Dot

    def emit(self, f: Function, rows: Lines, panel: Address, patch: Patch) -> None:
        dot, size = self.dot, self.dot.sums.itemsize
        column_bytes = rows.depth.round_up(dot.group)
        widths = [_PANELS * dot.columns, dot.columns, dot.lanes]
        for span in f.spans(patch.columns.round_up(dot.lanes), widths):
            width, columns = min(span.width, dot.columns), range(0, span.width, dot.lanes)
            first = panel + span.start * column_bytes
            vectors = [
                first + column_bytes * (x - x % width) + x % width * dot.group for x in columns
            ]
            with f.loop(0, patch.rows) as row:
                sums = patch.sums + row * patch.sums_stride + span.start * size
                accs = [f.variable(f.load(sums + x * size, dot.sums, dot.lanes)) for x in columns]
                for pair in small_rows.pairs_of(f, rows, patch.row + row):
                    factor = Reader.plain(I16).broadcast(f, dot, pair.values.address)
                    offset = pair.k.to(I64) * width
                    for acc, vector in zip(accs, vectors, strict=True):
                        weights = f.load(vector + offset, I8, dot.elements).to(I16)
                        acc.set(dot.multiply(f, acc, factor, weights))
                store_sums(f, [(sums, [acc.get() for acc in accs])], add=False)


@dataclass(frozen=True)
class SplitDriver(StreamDriver):
    """`for_method` has the list of pairs, and then the copy of a chunk."""

    set_aside: SetAside
    copy_panel: CopyPanel
    add_pairs: AddPairs

    def prepare_rows(self, task: Task, rows: Lines) -> None:
        task.f.run(self.set_aside, rows=rows, pairs=task.for_method)

    def prepare_chunk(self, task: Task, b: Value, first: Value) -> None:
        for column, vectors in self.panels_of_chunk(task, first):
            stored = self.panel(task, b, column)
            to = self.panel_for_tile(task, stored, column - first)
            task.f.run(self.copy_panel, panel=stored, vectors=vectors, depth=task.k, to=to)

    def panel_for_tile(self, task: Task, stored: Value, place_in_chunk: Value) -> Value:
        copy: Value = task.for_method + small_rows.list_bytes(task.rows, task.k).round_up(
            CACHE_LINE
        )
        column_bytes: Value = third(task.k) * SUMMED_STEPS
        return copy + place_in_chunk * column_bytes

    def complete(self, task: Task, b: Value, patch: Patch) -> None:
        rows = Lines(task.packed_a, task.line_stride, task.f.constant(1), task.rows, task.k)
        task.f.run(self.add_pairs, rows=rows, panel=self.panel(task, b, patch.column), patch=patch)


def _narrow_dot(each: Isa) -> Dot | None:
    return next((replace(dot, rows=ROWS) for dot in each.dots if dot.b_values), None)


class SplitStreaming(Streaming):
    method = "split"
    sources = ("quantizing",)

    @staticmethod
    def suits(each: Isa, dot: Dot) -> bool:
        return bool(_narrow_dot(each)) and dot.group == 2 and Streaming.suits(each, dot)

    def layout_refusal(self, problem: Problem) -> str | None:
        if not problem.source.rotated or problem.b.format.scales or problem.k > _DEEPEST:
            return f"needs a conditioned layer of 8 bits, with at most {_DEEPEST} inputs"
        return super().layout_refusal(problem)

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        return Reader(problem.a.format, I8, I8), Reader.plain(U8)

    def cycles(self, problem: Problem) -> float:
        """Setting pairs aside takes about half as long as quantizing does."""
        return super().cycles(problem) + COSTS.stream_input * problem.m * problem.k / 2

    def speed(self, problem: Problem) -> float:
        return 1 / (_LEAST_TIME + _COPYING / max(problem.m, 1) + _PAIRS / max(problem.k, 1))

    def chunk(self, problem: Problem) -> int:
        return max(super().chunk(problem), _PANELS * self.dot.columns)

    def most_rows(self, problem: Problem) -> int:
        return max(super().most_rows(problem), _LEAST_MC)

    def line_bytes(self, problem: Problem) -> int:
        return max(
            super().line_bytes(problem), small_rows.listed_offset(problem.k) + sizeof(Listed)
        )

    def own_bytes(self, problem: Problem, rows: int) -> int:
        pairs = round_up(small_rows.list_bytes(rows, problem.k), CACHE_LINE)
        return pairs + self.chunk(problem) * third(problem.k) * SUMMED_STEPS

    def driver(self, problem: Problem) -> StreamDriver:
        target, narrow = self.target, _narrow_dot(self.isa)
        assert narrow
        readers = Reader.plain(I8), Reader.plain(U8)
        tile = SplitTile(target, narrow, *readers, folds=False, prefetches=True)
        fields: dict[str, Any] = vars(super().driver(problem)) | {"tile": tile}
        return SplitDriver(
            **fields,
            set_aside=SetAside(target, narrow),
            copy_panel=CopyPanel(target, self.dot),
            add_pairs=AddPairs(target, self.dot),
        )
