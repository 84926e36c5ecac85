"""The general method: B in packed panels, and register tiles down the rows of A."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lowgemm.cpu import host
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.values import FLAG, Value
from lowgemm.cpu.kernels import epilogue, panels
from lowgemm.cpu.kernels.driver import (
    Driver,
    Schedule,
    Slab,
    Task,
    fit,
    lay_out_scratch,
    padded_stride,
)
from lowgemm.cpu.kernels.epilogue import Epilogue
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.packing import Order, PackLines, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import Tile
from lowgemm.cpu.runtime import compiler
from lowgemm.model.problem import SIZE_CLASSES, Problem

# Sums that must outlast a slab of K wait in scratch, which limits the rows of a task.
_MAX_SUMS_BYTES = 2 << 20
_MAX_COLUMNS = 2048


@dataclass(frozen=True)
class TiledDriver(Driver):
    tile: Tile
    pack_a: PackLines
    pack_b: PackPanels | None  # None for a B that was packed ahead of time
    a_in_place: bool
    a_offset: int

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        dot, size, band = self.dot, self.tile.b.stored.itemsize, task.launch.band
        for slab in task.slabs():
            b, column_bytes, skipped, column_sums = self._panels(task, item, slab)
            weight = slab.last.select(-self.a_offset, 0)
            with f.loop(0, task.rows, band) as first:
                rows = (task.rows - first).min(band)
                # With one slab, every band uses the same few rows of scratch.
                kept = (task.k > task.block_depth).select(first, 0)
                row_sums = task.line_sum(task.row_sums, kept)
                sums = task.sums(item) + (kept if self.epilogue else first) * task.sums_stride
                a, a_stride = self._band_of_a(f, task, item, slab, first, rows, row_sums)

                done = f.variable(0)
                with f.repeat() as leave_if:
                    row = done.get()
                    left = rows - row
                    # Two even strips at the end: a very short one would be bound by its loads.
                    height = (left <= dot.rows).select(left, left.ceil_div(2).min(dot.rows))
                    with f.loop(0, task.columns, dot.columns) as column:
                        width = (task.columns - column).min(dot.columns)
                        panel = (
                            b + column * column_bytes + width.round_up(dot.lanes) * skipped * size
                        )
                        f.run(
                            self.tile,
                            *(height, width, slab.depth, a + row * a_stride, a_stride, panel),
                            sums + row * task.sums_stride + column * dot.sums.itemsize,
                            *(task.sums_stride, task.adds_to_sums(slab)),
                            *(task.line_sum(column_sums, column), weight),
                        )
                    done.set(row + height)
                    leave_if(done >= rows)

                with f.when(slab.last):
                    task.finish(item, first, rows, sums, row_sums, column_sums)

    def _panels(self, task: Task, item: Value, slab: Slab) -> tuple[Value, Value, Value, Value]:
        """The first panel, the bytes of a column, the depth to skip in each, and the column sums."""
        source, start = task.columns_of_b(item, slab), task.block.column
        size = self.tile.b.stored.itemsize
        if self.pack_b is None:
            column_bytes = panels.column_bytes(self.dot, task.k, size)
            first = (
                source.origin + panels.panels_offset(self.dot, task.job.n) + start * column_bytes
            )
            return (
                first,
                column_bytes,
                slab.start,
                task.line_sum(source.origin + panels.SUMS_OFFSET, start),
            )
        column_bytes = panels.column_bytes(self.dot, slab.depth, size)
        with task.unless_just_packed(source, start):
            stride = column_bytes * self.dot.columns
            task.pack(self.pack_b, source, task.packed_b, stride, task.column_sums, slab)
        return task.packed_b, column_bytes, task.f.constant(0), task.column_sums

    def _band_of_a(
        self,
        f: Function,
        task: Task,
        item: Value,
        slab: Slab,
        first: Value,
        rows: Value,
        sums: Value,
    ) -> tuple[Value, Value]:
        source = task.rows_of_a(item, slab, first, rows)
        copied = f.constant(1, FLAG)
        if self.a_in_place:
            # The tile reads past a ragged row's end. That stays inside A if a later row lies above.
            is_last = (task.block.row + first + rows).eq(task.job.m)
            ragged = (slab.depth % self.dot.group).ne(0)
            copied = ragged & (
                is_last | (source.line_stride < self.dot.group * self.tile.a.stored.itemsize)
            )
        with f.when(copied):
            task.pack(self.pack_a, source, task.packed_a, task.line_stride, sums, slab)
        a = copied.select(task.packed_a, source.origin)
        return a, copied.select(task.line_stride, source.line_stride)


class Tiled(CpuKernel):
    method = "tiled"
    reads_packed = True

    def layout_refusal(self, problem: Problem) -> str | None:
        return None

    def _a_in_place(self, problem: Problem) -> bool:
        a, _ = self.readers(problem)
        readable = Order.of_rows(problem.a) is Order.ALONG_LINES and not problem.b_zero
        # Zen has vector pipes that cannot multiply, so there a tile converts A for nothing.
        converts = bool(a.offset or a.stored.kind == "b") and not compiler.host_cpu().startswith(
            "znver"
        )
        copy_pays = converts and problem.n > 2 * self.dot.columns
        return readable and a.stored.itemsize == a.result.itemsize and not copy_pays

    def cycles(self, problem: Problem) -> float:
        dot, m, n, k = self.dot, problem.m, problem.n, problem.k
        strips, vectors = -(-m // dot.rows), -(-n // dot.lanes)
        tiles = strips * -(-vectors // dot.vectors)
        step = max(m * vectors * dot.cycles, tiles * 8 * dot.cycles, strips * vectors)
        cycles = 40 + step * -(-k // dot.group) + 15 * tiles + m * vectors
        if not problem.packed:
            cycles += self.packing_cycles(Order.of_columns(problem.b), Order.ACROSS_LINES, n, k)
        if not self._a_in_place(problem):
            cycles += self.packing_cycles(Order.of_rows(problem.a), Order.ALONG_LINES, m, k)
        return cycles + (self.epilogue_cycles(problem) if epilogue.is_needed(problem, dot) else 0)

    def schedule(self, problem: Problem) -> Schedule:
        dot, caches, driver = self.dot, host.caches(), self._driver(problem)
        a_size, b_size = driver.pack_a.reader.result.itemsize, driver.tile.b.stored.itemsize
        # A block of B fills half of L2. A deep one saves passes over the sums; a wide one saves
        # passes over A, and reads a row-major B in longer runs, which matters most with few rows.
        streams_b = driver.pack_b and driver.pack_b.order is Order.ACROSS_LINES and problem.m <= 128
        widest = (16 if streams_b else 4) * dot.columns
        deepest = min(caches.l2 // 2 // (widest * b_size), dot.max_steps * dot.group)
        depth = fit(problem.k, deepest, dot.elements)
        columns = fit(problem.n, min(caches.l2 // 2 // (depth * b_size), _MAX_COLUMNS), dot.columns)

        # A band's sums and its copy of A stay in L1, but transposing takes whole cache lines of A.
        sums_bytes = padded_stride(columns * dot.sums.itemsize)
        row_bytes = sums_bytes * bool(driver.epilogue) + padded_stride(depth * a_size)
        band = max(2 * dot.rows, fit(problem.m, caches.l1 // 3 // row_bytes, dot.rows))
        if driver.pack_a.order is Order.ACROSS_LINES:
            band = fit(problem.m, 96, math.lcm(dot.rows, dot.lanes))
        rows, kept = 1 << 40, band
        if problem.k > depth or problem.k == SIZE_CLASSES[-1]:
            rows = kept = fit(problem.m, _MAX_SUMS_BYTES // sums_bytes, band)
        scratch = lay_out_scratch(
            *(dot, kept, columns),
            lines=band,
            line_bytes=depth * a_size,
            panels=0 if problem.packed else depth * columns * b_size,
            sums=bool(driver.epilogue),
        )
        return Schedule(driver, scratch, rows, columns, dot.rows, dot.columns, depth, band, 4)

    def _driver(self, problem: Problem) -> TiledDriver:
        target, dot, (a, b) = self.target, self.dot, self.readers(problem)
        in_place, finish, pack_b = self._a_in_place(problem), None, None
        if problem.packed:
            stored = panels.panel_type(b.values)
            from_panel = Reader(stored, stored, b.result)
        else:
            summing = bool(a.offset or problem.a_zero)
            pack_b = PackPanels(target, dot, b, Order.of_columns(problem.b), summing)
            from_panel = Reader.plain(b.result)
        # Where the tile converts A itself, the rare copy of A must leave it unconverted.
        to_band = Reader.plain(panels.panel_type(a.stored)) if in_place else a
        pack_a = PackLines(target, dot, to_band, Order.of_rows(problem.a), bool(problem.b_zero))
        tile = Tile(
            target, dot, a if in_place else Reader.plain(a.result), from_panel, bool(a.offset)
        )
        if epilogue.is_needed(problem, dot):
            finish = Epilogue.of(target, problem, dot, a.offset, 0, folded=True)
        return TiledDriver(
            target, dot, finish, problem.accumulate, tile, pack_a, pack_b, in_place, a.offset
        )
