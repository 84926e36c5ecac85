"""The method for rows that are costly to pack: they stay in cache, and a packed B streams past.

`tiled` packs A again for each block of B. Quantizing a row costs far more than copying it, and
needs the whole row, so a linear layer does that once, for a block of rows that fills half of L2.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from lowgemm.cpu import host, isa
from lowgemm.cpu.codegen import Function, Value
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.cost import COSTS
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.cpu.methods.grouped_tile import NEAR_BYTES, GroupedTile, SumGroups
from lowgemm.cpu.methods.schedule import (
    UNLIMITED,
    Schedule,
    ceil_div,
    fit,
    lay_out_scratch,
    padded_stride,
)
from lowgemm.cpu.methods.tile import Onward, Tile, panels_for, strips, word_speed
from lowgemm.cpu.methods.tiled import MAX_COLUMNS
from lowgemm.cpu.operands import grouped, panels
from lowgemm.cpu.operands.packing import Lines, Order, Pack
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import BYTE_SAFE, F32, I7, I8, U8
from lowgemm.model.problem import Problem, rounded_depth
from lowgemm.model.weights import GROUP_UNIT, HADAMARD, MAX_FEATURES

_LEAST_FINISHED = 64  # columns at a time: a narrow tile alone would not keep the epilogue busy
_MAX_MC = 384  # more rows would not make B's trip from memory any less noticeable
# A model's weights seldom stay in cache between calls. Small ones count for half, since a thread
# loses time on them where they do stay.
_BYTES_PER_CYCLE, _SMALL_BYTES_PER_CYCLE = 10, 20


@dataclass(frozen=True)
class StreamDriver(Driver):
    pack_a: Pack
    tile: Tile | GroupedTile
    sum_groups: SumGroups | None
    a_offset: int
    term_bytes: int
    strip_unit: int

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        dot = self.dot
        tile = self.tile
        slab = task.whole_depth()
        chunk = task.current.chunk
        a, b = task.rows_of_a(item, slab, 0, task.rows), task.columns_of_b(item, slab).origin
        # Another job of the series may have cut the rows in another way.
        with task.unless_just_packed(a, task.block.row + (task.rows << 48)):
            stride = task.line_stride * (dot.rows if dot.by_lane and not self.sum_groups else 1)
            task.pack(self.pack_a, a, task.packed_a, stride, task.row_terms, slab)
            self.prepare_rows(task, a._replace(origin=task.packed_a, line_stride=stride))

        height, width = tile.shape
        with f.loop(0, task.columns, chunk) as first:
            task.report(task.rows * (task.columns - first).min(chunk), task.k)
            self.prepare_chunk(task, b, first)
            for row, rows in strips(f, task.rows, height, self.strip_unit):
                stop = (first + chunk).min(task.columns)
                with f.loop(first, stop, together := round_up(_LEAST_FINISHED, width)) as column:
                    patch = Patch(
                        row=row,
                        rows=rows,
                        column=column,
                        columns=(stop - column).min(together),
                        sums=task.own_sums,
                        sums_stride=task.sums_stride,
                        row_terms=task.row_terms + row * self.term_bytes,
                        column_sums=b + (task.block.column + column) * dot.line_sums.itemsize,
                    )
                    # A tile that takes several panels at once gets a whole patch of them.
                    step = f.constant(width)
                    if getattr(tile, "panels", 1) > 1:
                        step = (patch.columns.eq(together) & rows.eq(1)).select(together, width)
                    with f.loop(0, patch.columns, step) as start:
                        columns = (patch.columns - start).min(step)
                        part = patch.part(dot, f.constant(0), rows, start, columns)
                        self._multiply_tile(f, task, b, part, part.column - first)
                    self.complete(task, b, patch)
                    task.finish(item, patch)

    def prepare_rows(self, task: Task, rows: Lines) -> None:
        if self.sum_groups:
            task.f.run(self.sum_groups, rows=rows, group=task.job.group, sums=task.for_method)

    def prepare_chunk(self, task: Task, b: Value, first: Value) -> None:
        """Before any rows pass the chunk that starts at that column."""

    def complete(self, task: Task, b: Value, patch: Patch) -> None:
        """Add to a patch's sums whatever the tile has left out."""

    def panels_of_chunk(self, task: Task, first: Value) -> Iterator[tuple[Value, Value]]:
        """A loop that yields each one's first column, and its width in vectors."""
        dot, stop = self.dot, (first + task.current.chunk).min(task.columns)
        with task.f.loop(first, stop, dot.columns) as column:
            yield column, (stop - column).min(dot.columns).ceil_div(dot.lanes)

    def panel_for_tile(self, task: Task, stored: Value, place_in_chunk: Value) -> Value:
        return stored

    def starts(self, task: Task, patch: Patch, place_in_chunk: Value) -> Value:
        """What the tile's sums start from."""
        return patch.column_sums

    def panel(self, task: Task, b: Value, column: Value) -> Value:
        first: Value = b + panels.offset(self.dot, task.job.n)
        depth: Value = round_up(task.k, self.dot.group)
        return first + depth * (column + task.f.value(task.block.column))

    def _multiply_tile(
        self, f: Function, task: Task, b: Value, patch: Patch, place_in_chunk: Value
    ) -> None:
        column, group = task.block.column + patch.column, task.job.group
        stored = self.panel(task, b, patch.column)
        call = TileCall(
            rows=patch.rows,
            columns=patch.columns,
            depth=task.k,
            a=task.packed_a + patch.row * task.line_stride,
            a_stride=task.line_stride,
            panel=self.panel_for_tile(task, stored, place_in_chunk),
            sums=patch.sums,
            sums_stride=patch.sums_stride,
            add=f.constant(0),
            column_sums=self.starts(task, patch, place_in_chunk),
            weight=f.constant(-self.a_offset),
        )
        if isinstance(self.tile, GroupedTile):
            groups = task.k.ceil_div(group)
            call = call._replace(panel=b + column * groups * self.tile.layout.column_bytes(group))
            a_sums = task.for_method + patch.row * groups * F32.itemsize
            f.run(self.tile, t=call, groups=groups, group=group, a_sums=a_sums)
        else:
            f.run(self.tile, t=call, onward=self._fetching(task, stored, patch))

    def _fetching(self, task: Task, panel: Value, patch: Patch) -> Onward:
        """Weights come from memory, so each strip fetches its share of the next chunk's panel."""
        dot = self.dot
        pace = (patch.rows * dot.columns).ceil_div(task.rows)
        next_chunk = (task.rows > dot.rows).select(task.current.chunk * task.k, NEAR_BYTES)
        ahead = panel + next_chunk + patch.row * dot.columns // task.rows * task.k
        stride = round_up(task.k, dot.group) * dot.columns
        return Onward.single(task.f)._replace(panel_stride=stride, ahead=ahead, pace=pace)


class Streaming(CpuKernel):
    method = "stream"
    reads_packed = True
    sources: ClassVar[tuple[str, ...]] = ("strided", "quantizing")
    widens = False

    @staticmethod
    def suits(each: Isa, dot: Dot) -> bool:
        """It never packs B, so it is of use only where it reads what `pack` or a layer makes."""
        fits = panels.layout_of(dot) == panels.layout_of(isa.packer(I8)[1])
        takes_all_bytes = I8 in dot.takes and not (dot.leaves or dot.b_values)
        return (takes_all_bytes and (fits or dot is grouped.dot(8))) or dot is isa.packer(I7)[1]

    def fits_packed(self, problem: Problem) -> bool:
        if problem.b.format.scales:
            return self.dot is grouped.dot(problem.b.format.bits)
        return super().fits_packed(problem) and panels.storage_for(problem).stacked == 1

    def layout_refusal(self, problem: Problem) -> str | None:
        if problem.k > rounded_depth(MAX_FEATURES):
            return "keeps whole rows in cache, and these are too long"
        if self.dot.b_values and not (
            problem.spans[1] or problem.b.format.scales or problem.stored in BYTE_SAFE
        ):
            return "needs weights of 7 bits"
        return None if problem.packed else "needs a packed B"

    def cost(self, problem: Problem) -> float:
        """Rows that are only copied are left to `tiled`, which blocks K too."""
        return math.inf if problem.source == STRIDED else super().cost(problem)

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        if self.dot.b_values and problem.source.levels < 64:
            return Reader(problem.a.format, I8, U8, lift=64), Reader.plain(I8)
        if not problem.b.format.scales:
            return super().readers(problem)
        layout = grouped.GroupedLayout(self.dot, problem.b.format)
        return Reader(problem.a.format, I8, layout.row_format), Reader.plain(layout.code_format)

    def cycles(self, problem: Problem) -> float:
        dot, (m, n, k) = self.dot, (problem.m, problem.n, problem.k)
        steps = dot.step_cycles(max(m, 1), ceil_div(n, dot.lanes)) * ceil_div(k, dot.group)
        steps *= COSTS.stream_grouped if problem.b.format.scales else 1
        return (
            COSTS.stream
            + steps / self.speed(problem)
            + COSTS.stream_input * m * k
            + COSTS.stream_output * m * n
        )

    def speed(self, problem: Problem) -> float:
        """Over that of the plain tile."""
        return word_speed(self.steps(problem))

    def steps(self, problem: Problem) -> int:
        """That the tile adds up in int16. At 7 bits, four products fit: 4 * 127 * 64 < 2**15."""
        return 2 if self.readers(problem)[0].lift else 1

    def chunk(self, problem: Problem) -> int:
        """The columns that all strips of rows pass in turn, while they are in L2."""
        room = host.caches().l2 // 8 // max(problem.k, HADAMARD)
        return fit(problem.n, min(room, MAX_COLUMNS), self.driver(problem).tile.shape[1])

    def most_rows(self, problem: Problem) -> int:
        """Of a task. Once they are quantized, they fill half of L2."""
        row_bytes = max(problem.k, HADAMARD) * self.readers(problem)[0].result.itemsize
        return min(host.caches().l2 // 2 // row_bytes, _MAX_MC)

    def shared_cycles(self, problem: Problem) -> float:
        nbytes = problem.n * problem.k * problem.b.format.bits / 8
        rate = _BYTES_PER_CYCLE if nbytes > host.caches().l2 // 2 else _SMALL_BYTES_PER_CYCLE
        return max(problem.batch, 1) * max(self.cycles(problem), COSTS.stream + nbytes / rate)

    def driver(self, problem: Problem) -> StreamDriver:
        target, dot, (a, b) = self.target, self.dot, self.readers(problem)
        scales = problem.b.format.scales
        source = self.source(problem, in_panels=dot.by_lane and not scales)
        tile: Tile | GroupedTile = GroupedTile(
            target, grouped.GroupedLayout(dot, problem.b.format), bool(problem.source.group)
        )
        if not scales:
            kept = panels.element_format(b.values)
            readers = Reader.plain(a.result), Reader(kept, kept, b.result)
            tile = Tile(target, dot, *readers, folds=bool(a.offset), prefetches=True)
            tile = replace(tile, panels=panels_for(dot, problem.m), steps=self.steps(problem))
        return StreamDriver(
            target=target,
            dot=dot,
            epilogue=Epilogue.of(target, problem, dot, a_offset=a.offset, folded=True),
            accumulate=problem.accumulate,
            pack_a=source.packer(a, Order.of_rows(problem.a)),
            tile=tile,
            sum_groups=SumGroups(target, a.result) if scales else None,
            a_offset=a.offset,
            term_bytes=source.term_bytes,
            strip_unit=1 if scales else dot.strip_unit,
        )

    def line_bytes(self, problem: Problem) -> int:
        scales = problem.b.format.scales
        reach = round_up(scales.longest, HADAMARD) if scales else 0  # of the last group, past K
        length = self.source(problem, False).line_length(problem.k) + reach
        return length * self.readers(problem)[0].result.itemsize

    def own_bytes(self, problem: Problem, rows: int) -> int:
        return rows * (problem.k // GROUP_UNIT + 1) * F32.itemsize if problem.b.format.scales else 0

    def schedule(self, problem: Problem) -> Schedule:
        target, dot, driver = self.target, self.dot, self.driver(problem)
        source = self.source(problem, False)
        line_bytes = self.line_bytes(problem)
        height, width = driver.tile.shape
        mc = fit(problem.m, self.most_rows(problem), height)
        scratch = lay_out_scratch(
            dot,
            height,
            round_up(round_up(_LEAST_FINISHED, width), target.vector_bytes // 2),
            lines=mc,
            line_bytes=line_bytes,
            has_sums=True,
            row_terms=(mc + dot.lanes) * source.term_bytes,
            for_source=source.scratch_bytes(
                driver.pack_a, round_up(mc, dot.lanes) * padded_stride(line_bytes)
            ),
            for_method=self.own_bytes(problem, mc),
        )
        return Schedule(
            driver=driver,
            scratch=scratch,
            mc=mc,
            nc=UNLIMITED,
            kc=UNLIMITED,
            mr=height,
            nr=width,
            chunk=self.chunk(problem),
            # Cutting the columns makes each thread pack the same rows, so rows are cut more
            # readily, and many rows are cut less often.
            tasks_per_thread=4 if problem.m <= 32 else 2,
            row_weight=16,
        )
