"""The general method: B in packed panels, and register tiles down the rows of A."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.values import FLAG, Value
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels import cost, epilogue
from lowgemm.cpu.kernels import panels as prepacked
from lowgemm.cpu.kernels.abi import Scratch
from lowgemm.cpu.kernels.cost import ceil_div
from lowgemm.cpu.kernels.driver import (
    Driver,
    Schedule,
    Slab,
    Task,
    fit,
    is_far,
    lay_out_scratch,
    padded_stride,
    round_up,
)
from lowgemm.cpu.kernels.epilogue import Epilogue, Patch
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.mirror import Mirror
from lowgemm.cpu.kernels.packing import Order, Pack, PackLines, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import Tile, strips
from lowgemm.model.problem import SIZE_CLASSES, Problem, Step

# Sums that must outlast a slab of K wait in scratch, which limits the rows of a task.
_MAX_SUMS_BYTES = 2 << 20
MAX_COLUMNS = 2048
_TALL_BLOCK = 4096
_LOOKAHEAD = 24  # rows; hardware alone does not keep up with several slow streams


class Panels(NamedTuple):
    """A task's columns of B, for one slab."""

    first: Value
    column_bytes: Value
    skipped: Value  # the bytes of each column that belong to earlier slabs
    sums: Value
    starts: Value  # what the tile's accumulators start from, for each column

    def at(self, dot: Dot, column: Value, width: Value) -> Value:
        return self.first + column * self.column_bytes + width.round_up(dot.lanes) * self.skipped


@dataclass(frozen=True)
class TiledDriver(Driver):
    tile: Tile
    pack_a: Pack
    pack_b: PackPanels | None  # None for a B that was packed ahead of time
    a_in_place: bool
    a_offset: int
    finishes_tiles: bool  # as opposed to whole bands
    strip_unit: int
    triangular: bool  # whether tiles below the diagonal are left out

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        zero, height = f.constant(0), task.launch.band
        if self.triangular:
            task.rows = task.rows.min(task.block.column + task.columns - task.block.row)
            with f.when(task.rows <= 0):
                self.dot.end(f)
                f.ret()
        for slab in task.slabs():
            b = self.panels(task, item, slab)
            block = task.patch(item)._replace(column_sums=b.sums)
            with f.loop(0, task.rows, height) as first:
                # With one slab, every band uses the same few rows of scratch.
                kept = (task.k > task.block_depth).select(first, 0) if self.epilogue else first
                rows = (task.rows - first).min(height)
                band = block.part(self.dot, kept, rows, zero, task.columns)._replace(row=first)
                task.report(rows * task.columns * (1 + self.triangular), slab.depth)
                self._multiply_band(f, task, item, slab, band, b)
                if not self.finishes_tiles:
                    with f.when(slab.last):
                        task.finish(item, band)

    def _multiply_band(
        self, f: Function, task: Task, item: Value, slab: Slab, band: Patch, b: Panels
    ) -> None:
        dot = self.dot
        a, a_stride = self.band_of_a(f, task, item, slab, band)
        weight = slab.last.select(-self.a_offset, 0)
        single = self.finishes_tiles or self.triangular
        joined = None if single else band.columns <= dot.columns
        for row, height in strips(f, band.rows, dot.rows, self.strip_unit, joined):
            start = f.constant(0)
            if self.triangular:
                below = (task.block.row + band.row + row - task.block.column).max(0)
                start = below // dot.columns * dot.columns
            ahead, ahead_stride, pace = self._ahead(task, item, slab, band, row, start)
            done = f.variable(start)
            with f.repeat() as leave_if:
                column = done.get()
                left = band.columns - column
                leave_if(left <= 0)
                most = dot.columns if self.finishes_tiles else left - left % dot.columns
                width = (left < dot.columns).select(left, most)
                tile = band.part(dot, row, height, column, width)
                f.run(
                    self.tile,
                    *(height, width, slab.depth, a + row * a_stride, a_stride),
                    b.at(dot, column, width.min(dot.columns)),
                    *(tile.sums, tile.sums_stride, task.adds_to_sums(slab)),
                    *(b.starts + column * dot.line_sums.itemsize, weight),
                    b.column_bytes * dot.columns,
                    *(ahead + (column - start) // dot.columns * ahead_stride, ahead_stride, pace),
                )
                if self.finishes_tiles:
                    with f.when(slab.last):
                        task.finish(item, tile)
                done.set(column + width)

    def _ahead(
        self, task: Task, item: Value, slab: Slab, band: Patch, row: Value, start: Value
    ) -> tuple[Value, Value, Value]:
        """The `Run` fields by which a strip's tiles fetch a later strip of A between them."""
        dot, panels = self.dot, (band.columns - start).ceil_div(self.dot.columns)
        distance = _LOOKAHEAD if self.a_in_place else task.launch.band
        later = task.rows_of_a(item, slab, band.row + row + distance, band.rows)
        each = task.f.constant(1)  # rows for a tile; if several, they are taken to be contiguous
        for count in range(dot.rows - 1, 0, -1):
            each = (panels <= count).select(ceil_div(dot.rows, count), each)
        return later.origin, later.line_stride * each, later.depth_stride * each

    def panels(self, task: Task, item: Value, slab: Slab) -> Panels:
        dot, source, start = self.dot, task.columns_of_b(item, slab), task.block.column
        size = self.tile.b.stored.itemsize
        if self.pack_b is None:
            column_bytes = prepacked.column_bytes(dot, task.k, size)
            first = source.origin + prepacked.panels_offset(dot, task.job.n) + start * column_bytes
            sums = source.origin + prepacked.SUMS_OFFSET + start * dot.line_sums.itemsize
            return Panels(first, column_bytes, slab.start * size, sums, sums)
        column_bytes = prepacked.column_bytes(dot, slab.depth, size)
        with task.unless_just_packed(source, start):
            stride = column_bytes * dot.columns
            task.pack(self.pack_b, source, task.packed_b, stride, task.column_sums, slab)
        return Panels(task.packed_b, column_bytes, task.f.constant(0), *[task.column_sums] * 2)

    def band_of_a(
        self, f: Function, task: Task, item: Value, slab: Slab, band: Patch
    ) -> tuple[Value, Value]:
        """Its first row and their stride: in place if that is possible, and else a copy."""
        source = task.rows_of_a(item, slab, band.row, band.rows)
        copied = f.constant(1, FLAG)
        if self.a_in_place:
            # The tile reads past a ragged row's end. That stays inside A if later rows lie above.
            later = (task.job.m - (task.block.row + band.row + band.rows)) * source.line_stride
            ragged = (slab.depth % self.dot.group).ne(0)
            copied = ragged & (later < self.dot.group * self.tile.a.stored.itemsize)
        with f.when(copied):
            stride = task.line_stride * (self.dot.rows if self.dot.by_lane else 1)
            task.pack(self.pack_a, source, task.packed_a, stride, band.row_sums, slab)
        a = copied.select(task.packed_a, source.origin)
        return a, copied.select(task.line_stride, source.line_stride)


class Tiled(CpuKernel):
    method = "tiled"
    reads_packed = True
    deepest = 1 << 20  # of a slab

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return True

    def layout_refusal(self, problem: Problem) -> str | None:
        allowed, found = self.dot.b_values, problem.spans[1]
        if allowed and not (found and allowed.holds(found)):
            return "needs an operand of 7 bits, and a product large enough to scan it"
        return None

    def a_in_place(self, problem: Problem) -> bool:
        dot, (a, _) = self.dot, self.readers(problem)
        readable = Order.of_rows(problem.a) is Order.ALONG_LINES and not problem.b_zero
        readable &= a.stored.itemsize == a.result.itemsize and not (dot.by_lane or dot.own_tile)
        converts = bool(a.offset or a.stored.kind == "b") and not host.has_spare_vector_pipes()
        return readable and not (converts and problem.n > 2 * dot.columns)

    def _is_triangular(self, problem: Problem) -> bool:
        """Mirroring an element costs about what 64 products do, so K must be deep enough."""
        large = problem.m > 2 * self.dot.columns and problem.k >= 32 * self.dot.group
        return problem.symmetric and large and problem.out.across == Step.UNIT

    def multiplying_cycles(self, problem: Problem) -> float:
        vectors, groups = ceil_div(problem.n, self.dot.lanes), ceil_div(problem.k, self.dot.group)
        return self.dot.step_cycles(problem.m, vectors) * groups

    def scratch(self, **sizes: Any) -> Scratch:
        return lay_out_scratch(self.dot, **sizes)

    def _packing_a(self, problem: Problem) -> cost.Packing:
        pack = cost.pack_panels if self.dot.by_lane else cost.pack_lines
        return pack(self.target, self.dot, problem.a, problem.m, problem.k)

    def _packing_b(self, problem: Problem) -> cost.Packing:
        return cost.pack_panels(self.target, self.dot, problem.b.transposed(), problem.n, problem.k)

    def repeated_cycles(self, problem: Problem) -> float:
        one_panel = problem.n <= self.dot.columns and not problem.packed
        return self._packing_b(problem).cycles * one_panel

    def cycles(self, problem: Problem) -> float:
        dot, m, n = self.dot, problem.m, problem.n
        strips, vectors = ceil_div(m, dot.rows), ceil_div(n, dot.lanes)
        across = ceil_div(vectors, dot.vectors)
        cycles = 380 + self.multiplying_cycles(problem)
        cycles += 8.5 * strips * across + 1.3 * m * vectors * dot.registers
        if self._is_triangular(problem):
            cycles *= 0.5 + 0.5 * dot.columns / n
        if not problem.packed:
            cycles += self._packing_b(problem).cycles
        if not self.a_in_place(problem):
            cycles += self._packing_a(problem).cycles
        return cycles + (cost.epilogue(dot, problem) if epilogue.is_needed(problem, dot) else 0)

    def schedule(self, problem: Problem) -> Schedule:
        dot, caches, driver = self.dot, host.caches(), self.driver(problem)
        a_size, b_size = driver.pack_a.reader.result.itemsize, driver.tile.b.stored.itemsize
        # A block of B fills half of L2. A deep one saves passes over the sums; a wide one saves
        # passes over A, and reads a row-major B in longer runs, which matters most with few rows.
        streams_b = driver.pack_b and driver.pack_b.order.is_across and problem.m <= 128
        widest = fit(problem.n, (16 if streams_b else 4) * dot.columns, dot.columns)
        deepest = min(caches.l2 // 2 // (widest * b_size), dot.max_steps * dot.group, self.deepest)
        depth = fit(problem.k, deepest, dot.elements)
        columns = fit(problem.n, min(caches.l2 // 2 // (depth * b_size), MAX_COLUMNS), dot.columns)

        # A band's sums and its copy of A stay in L1, but transposing takes whole cache lines of A.
        sums_bytes = padded_stride(columns * dot.sums.itemsize)
        row_bytes = sums_bytes * bool(driver.epilogue) + padded_stride(depth * a_size)
        band = max(2 * dot.rows, fit(problem.m, caches.l1 // 2 // row_bytes, dot.rows))
        if driver.pack_a.order.is_across:
            band = fit(problem.m, 96, math.lcm(dot.rows, dot.lanes))
        # A very tall A passes once, in storage order, at the price of packing B for each block.
        # A shallow product is bound by its stores, so threads take whole rows of the result: side
        # by side, they would fault in the same pages and prefetch each other's cache lines.
        shallow = (
            problem.k <= min(32 * dot.group, problem.m) and problem.m > 16 and not driver.triangular
        )
        rows_first = (problem.m == SIZE_CLASSES[-1] or shallow) and problem.n > columns
        rows, kept = round_up(_TALL_BLOCK, band) if rows_first else 1 << 40, band
        if problem.k > depth or problem.k == SIZE_CLASSES[-1]:
            rows = kept = fit(problem.m, _MAX_SUMS_BYTES // sums_bytes, band)
        scratch = self.scratch(
            rows=kept,
            columns=columns,
            lines=band,
            line_bytes=depth * a_size,
            panels=0 if problem.packed else depth * columns * b_size,
            sums=bool(driver.epilogue),
        )
        # Within one slab, a thread packs B once for all its rows, so short tasks cost nothing.
        short = problem.k <= depth and problem.m > 512
        # Across slabs, each task packs it anew, which few rows cannot pay for twice.
        repacks = problem.k > depth and problem.n <= columns and not problem.packed
        tasks = (
            16 if short else 2 if driver.triangular else 1 if repacks and problem.m <= 512 else 4
        )
        mirror = Mirror(self.target, dot, None, False, problem.out.dtype.itemsize)
        return Schedule(
            *(driver, scratch, rows, columns, dot.rows, dot.columns, depth, band),
            tasks_per_thread=tasks,
            row_weight=MAX_COLUMNS if shallow else 8 if short else 1,
            rows_first=rows_first,
            second_driver=mirror if driver.triangular else None,
        )

    def driver(self, problem: Problem) -> TiledDriver:
        target, dot, (a, b) = self.target, self.dot, self.readers(problem)
        in_place, finish, pack_b = self.a_in_place(problem), None, None
        if problem.packed:
            stored = prepacked.panel_type(b.values)
            from_panel = Reader(stored, stored, b.result)
        else:
            summing = bool(a.offset or problem.a_zero)
            pack_b = PackPanels(target, dot, b, self._packing_b(problem).order, summing)
            from_panel = Reader.plain(b.result)
        # Where the tile converts A itself, the rare copy of A must leave it unconverted.
        to_band = Reader.plain(prepacked.panel_type(a.stored)) if in_place else a
        packing = (to_band, self._packing_a(problem).order, bool(problem.b_zero))
        pack_a: Pack = PackLines(target, dot, *packing)
        if dot.by_lane:
            pack_a = PackPanels(target, dot.for_a, *packing)
        tile = Tile(
            target,
            dot,
            a if in_place else Reader.plain(a.result),
            from_panel,
            bool(a.offset),
            pack_a.order is Order.ALONG_LINES and is_far(problem.m, problem.k, a.stored.itemsize),
        )
        if epilogue.is_needed(problem, dot):
            finish = Epilogue.of(target, problem, dot, a.offset, 0, folded=True)
        # A deep tile can afford a call of its own, and its stores then drain under the next tile.
        triangular = self._is_triangular(problem)
        drains = problem.k >= 32 * dot.group and problem.stores and problem.out.dtype.itemsize > 1
        by_tile = finish is not None and (triangular or drains)
        parts = (tile, pack_a, pack_b, in_place, a.offset, by_tile, dot.strip_unit, triangular)
        return TiledDriver(target, dot, finish, problem.accumulate, *parts)
