"""The general method: B in packed panels, and register tiles down the rows of A."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu import host
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.values import I32, Value
from lowgemm.cpu.kernels import epilogue, panels
from lowgemm.cpu.kernels.driver import (
    Driver,
    Schedule,
    Slab,
    Task,
    fit,
    lay_out_scratch,
    padded_stride,
    round_up,
)
from lowgemm.cpu.kernels.epilogue import Epilogue
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.packing import Order, PackLines, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import Tile
from lowgemm.model.problem import Problem

import os
T = lambda name, default: int(os.environ.get(name, default))

# Sums that must outlast a slab of K wait in scratch, which limits the rows of a task.
_MAX_SUMS_BYTES = 2 << 20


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
                row_sums = task.row_sums + kept * I32.itemsize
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
                        panel = b + column * column_bytes + width.round_up(dot.lanes) * skipped * size
                        f.run(
                            self.tile,
                            *(height, width, slab.depth, a + row * a_stride, a_stride, panel),
                            sums + row * task.sums_stride + column * dot.sums.itemsize,
                            *(task.sums_stride, task.adds_to_sums(slab)),
                            *(column_sums + column * I32.itemsize, weight, panel, 0),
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
            first = source.origin + panels.header_bytes(task.job.n) + start * column_bytes
            return first, column_bytes, slab.start, source.origin + start * I32.itemsize
        column_bytes = panels.column_bytes(self.dot, slab.depth, size)
        with task.unless_just_packed(source, start):
            stride = column_bytes * self.dot.columns
            task.pack(self.pack_b, source, task.packed_b, stride, task.column_sums, slab)
        return task.packed_b, column_bytes, task.f.constant(0), task.column_sums

    def _band_of_a(
        self, f: Function, task: Task, item: Value, slab: Slab, first: Value, rows: Value, sums: Value
    ) -> tuple[Value, Value]:
        source = task.rows_of_a(item, slab, first, rows)
        copied = f.constant(0).eq(0)
        if self.a_in_place:
            # The tile reads past a ragged row's end. That stays inside A if a later row lies above.
            is_last = (task.block.row + first + rows).eq(task.job.m)
            ragged = (slab.depth % self.dot.group).ne(0)
            copied = ragged & (is_last | (source.line_stride < self.dot.group * self.tile.a.stored.itemsize))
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
        converts = a.offset or a.stored.kind == "b"
        return readable and a.stored.itemsize == a.result.itemsize and not (converts and problem.n >= T("PA", 512))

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
        # A block of B fills half of L2. A deep one saves passes over the sums; a wide one, over A.
        depth = fit(problem.k, T("KC", 2048) * caches.l2 // (1<<20) // b_size, dot.elements)
        columns = fit(problem.n, min(caches.l2 * T("L2", 50) // 100 // (depth * b_size), 2048), dot.columns)
        line_stride = padded_stride(depth * a_size)
        sums_stride = padded_stride(columns * dot.sums.itemsize)

        # A band's sums and its copy of A stay in L1, but transposing takes whole lines of A's.
        row_bytes = sums_stride * bool(driver.epilogue) + line_stride
        transposing = driver.pack_a.order is Order.ACROSS_LINES
        band = 96 if transposing else fit(problem.m, caches.l1 // 3 // row_bytes, dot.rows)
        if not transposing and band < problem.m <= 2 * dot.rows:
            band = 2 * dot.rows
        rows = fit(1 << 20, _MAX_SUMS_BYTES // sums_stride if problem.k > depth else 1 << 20, band)
        kept = min(rows, round_up(problem.m, band) if problem.m < 16384 else rows) if problem.k > depth else band
        if problem.k > depth:
            rows = kept
        scratch = lay_out_scratch(
            line_stride,
            sums_stride,
            a=round_up(band, dot.lanes) * line_stride,
            b=0 if problem.packed else depth * columns * b_size,
            sums=kept * sums_stride if driver.epilogue else 0,
            row_sums=(kept + dot.lanes) * I32.itemsize,
            column_sums=columns * I32.itemsize,
        )
        return Schedule(driver, scratch, rows, columns, dot.rows, dot.columns, depth, band, 4)

    def _driver(self, problem: Problem) -> TiledDriver:
        target, dot, (a, b) = self.target, self.dot, self.readers(problem)
        in_place, finish, pack_b = self._a_in_place(problem), None, None
        if problem.packed:
            stored = panels.panel_type(b.stored)
            from_panel = Reader(stored, stored, b.result)
        else:
            summing = bool(a.offset or problem.a_zero)
            pack_b = PackPanels(target, dot, b, Order.of_columns(problem.b), summing)
            from_panel = Reader.plain(b.result)
        # Where the tile converts A itself, the rare copy of A must leave it unconverted.
        to_band = Reader.plain(panels.panel_type(a.stored)) if in_place else a
        pack_a = PackLines(target, dot, to_band, Order.of_rows(problem.a), bool(problem.b_zero))
        tile = Tile(target, dot, a if in_place else Reader.plain(a.result), from_panel, bool(a.offset))
        if epilogue.is_needed(problem, dot):
            finish = Epilogue.of(target, problem, dot, a.offset, 0, folded=True)
        return TiledDriver(
            target, dot, finish, problem.accumulate, tile, pack_a, pack_b, in_place, a.offset
        )
