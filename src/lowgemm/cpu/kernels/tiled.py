"""The general method: B in packed panels, and register tiles down the rows of A."""

from __future__ import annotations

import math
from typing import Any

from lowgemm.cpu import host
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.isa.wide import is_widened
from lowgemm.cpu.kernels import cost, epilogue
from lowgemm.cpu.kernels import panels as prepacked
from lowgemm.cpu.kernels.abi import Scratch
from lowgemm.cpu.kernels.bands import TiledDriver
from lowgemm.cpu.kernels.cost import ceil_div
from lowgemm.cpu.kernels.driver import (
    Schedule,
    fit,
    is_far,
    lay_out_scratch,
    padded_stride,
    round_up,
)
from lowgemm.cpu.kernels.epilogue import Epilogue
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.mirror import Mirror
from lowgemm.cpu.kernels.packing import Order, Pack, PackLines, PackPanels
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import Tile
from lowgemm.model.problem import SIZE_CLASSES, Problem, Step

# Sums that must outlast a slab of K wait in scratch, which limits the rows of a task.
_MAX_SUMS_BYTES = 2 << 20
MAX_COLUMNS = 2048
_TALL_BLOCK = 4096
_MAX_KEPT_BYTES = 5 << 20  # of packed rows of A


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
        converts |= bool(a.shift or a.magnitudes)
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
        cycles = 120 + self.multiplying_cycles(problem)
        cycles += 8.0 * strips * across + 1.5 * m * vectors * dot.registers
        if vectors == 1 and self.a_in_place(problem):  # each broadcast serves only one multiply
            flips = self.readers(problem)[0].offset
            cycles += (0.088 if flips else 0.018) * m * ceil_div(problem.k, dot.group)
        if problem.k % dot.group:  # the last band is copied, and B is packed with masks
            cycles += 4.4 * min(m, 256) + 16 * vectors
        if self._is_triangular(problem):
            cycles *= 0.5 + 0.5 * dot.columns / n
        if not problem.packed:
            cycles += self._packing_b(problem).cycles
        if not self.a_in_place(problem):
            cycles += self._packing_a(problem).cycles
        return cycles + (cost.epilogue(dot, problem) if epilogue.is_needed(problem, dot) else 0)

    def line_bytes(self, problem: Problem, depth: int) -> int:
        """Of a packed row of A."""
        return depth * self.readers(problem)[0].result.itemsize

    def _block(self, problem: Problem) -> tuple[int, int]:
        """The depth and the columns of a block of B, which fills half of L2.

        A deep one saves passes over the sums. A wide one saves passes over A, and reads a row-major
        B in longer runs, which matters most with few rows.
        """
        dot, b = self.dot, self.readers(problem)[1]
        stored = prepacked.panel_type(b.values) if problem.packed else b.result
        room = host.caches().l2 // 2 // stored.itemsize
        panels = 4
        if problem.packed and problem.m <= 2 * dot.rows:
            panels = 1  # nothing is reused, so they pass whole, as they are stored
        elif not problem.packed and problem.m <= 128 and self._packing_b(problem).order.is_across:
            panels = 16
        widest = fit(problem.n, panels * dot.columns, dot.columns)
        deepest = min(room // widest, dot.max_steps * dot.group, self.deepest)
        depth = fit(problem.k, deepest, dot.elements)
        return depth, fit(problem.n, min(room // depth, MAX_COLUMNS), dot.columns)

    def _kept_rows(self, problem: Problem) -> int:
        """How many packed rows of A serve all blocks of B, or 0 if that would save nothing.

        B is then packed again for each such block of rows.
        """
        depth, columns = self._block(problem)
        if self.a_in_place(problem) or self._is_triangular(problem):
            return 0
        slabs = ceil_div(max(problem.k, 1), depth)
        rows = _MAX_KEPT_BYTES // (slabs * padded_stride(self.line_bytes(problem, depth)))
        pays = problem.n > columns and rows >= 2 * columns and problem.k < SIZE_CLASSES[-1]
        return rows * pays

    def schedule(self, problem: Problem) -> Schedule:
        dot, driver, (depth, columns) = self.dot, self.driver(problem), self._block(problem)
        # A band's sums and its copy of A stay in L1, but transposing takes whole cache lines of A.
        sums_bytes = padded_stride(columns * dot.sums.itemsize)
        line_bytes = self.line_bytes(problem, depth)
        row_bytes = sums_bytes * bool(driver.epilogue) + padded_stride(line_bytes)
        band = max(2 * dot.rows, fit(problem.m, host.caches().l1 // 2 // row_bytes, dot.rows))
        if driver.pack_a.order.is_across:
            band = fit(problem.m, 96, math.lcm(dot.rows, dot.lanes))

        # A very tall A passes once, in storage order, at the price of packing B for each block.
        # A shallow product is bound by its stores, so threads take whole rows of the result: side
        # by side, they would fault in the same pages and prefetch each other's cache lines.
        shallow = problem.k <= min(32 * dot.group, problem.m) and problem.m > 16
        cheap = problem.packed or 4 * self._packing_b(problem).cycles < self.cycles(problem)
        shallow &= cheap and not driver.triangular
        rows_first = (problem.m == SIZE_CLASSES[-1] or shallow) and problem.n > columns
        rows, summed, lines = round_up(_TALL_BLOCK, band) if rows_first else 1 << 40, band, band
        if problem.k > depth:
            rows = summed = fit(problem.m, _MAX_SUMS_BYTES // sums_bytes, band)
        if driver.keeps_a:
            rows = fit(problem.m, min(rows, self._kept_rows(problem)), band)
            rows_first, lines = True, rows * ceil_div(max(problem.k, 1), depth)
        scratch = self.scratch(
            rows=summed,
            columns=columns,
            lines=lines,
            line_bytes=line_bytes,
            panels=0 if problem.packed else depth * columns * driver.tile.b.stored.itemsize,
            sums=bool(driver.epilogue),
        )

        # Within one slab, a thread packs B once for all its rows, so short tasks cost nothing,
        # unless they are so short that they change hands, and cache lines with them, on every call.
        # Across slabs each task packs B anew, which few rows cannot pay for twice.
        short = problem.k <= depth and problem.m > 512 and not (driver.keeps_a or shallow)
        tasks = 16 if short else 2 if shallow or driver.keeps_a or driver.triangular else 4
        if problem.k > depth and problem.n <= columns and problem.m <= 512 and not problem.packed:
            tasks = 1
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
        keeps = bool(self._kept_rows(problem))
        # Copying waits for memory as tiles do not, so there even L3 is far.
        far = is_far(problem.m, problem.k, a.stored.itemsize * (1 if in_place else 8))
        prefetches = keeps or (far and pack_a.order is Order.ALONG_LINES)
        from_band = a if in_place else Reader.plain(a.result)
        folds = bool(a.offset) and not is_widened(dot)  # the correction would not fit int32
        tile = Tile(target, dot, from_band, from_panel, folds, prefetches)
        if epilogue.is_needed(problem, dot):
            finish = Epilogue.of(target, problem, dot, a.offset, 0, folded=folds)
        # A deep tile can afford a call of its own, and its stores then drain under the next tile.
        triangular = self._is_triangular(problem)
        drains = problem.k >= 32 * dot.group and problem.stores and problem.out.dtype.itemsize > 1
        return TiledDriver(
            target=target,
            dot=dot,
            epilogue=finish,
            accumulate=problem.accumulate,
            tile=tile,
            pack_a=pack_a,
            pack_b=pack_b,
            a_in_place=in_place,
            keeps_a=keeps,
            a_offset=a.offset,
            finishes_tiles=finish is not None and (triangular or drains),
            strip_unit=dot.strip_unit,
            triangular=triangular,
        )
