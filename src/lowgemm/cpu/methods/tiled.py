"""The general method: B in packed panels, and register tiles down the rows of A."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

from lowgemm.cpu import host
from lowgemm.cpu.epilogue import routine as epilogue
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.isa.wide import is_widened
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.cost import COSTS
from lowgemm.cpu.methods.fused import FusedTiles
from lowgemm.cpu.methods.mirror import Mirror
from lowgemm.cpu.methods.schedule import (
    UNLIMITED,
    Schedule,
    ceil_div,
    fit,
    is_far,
    lay_out_scratch,
    padded_stride,
)
from lowgemm.cpu.methods.tile import Tile, panels_for, word_speed
from lowgemm.cpu.methods.tiled_driver import TiledDriver
from lowgemm.cpu.methods.unpacking_tile import MOST_ROWS, UnpackingTile
from lowgemm.cpu.operands import panels
from lowgemm.cpu.operands.packing import Order, PackPanels
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.unpacking import ExpandPanel, PanelReader
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import BYTE_SAFE, I8, SMALL_QUADS, TINY_FLOATS
from lowgemm.model.geometry import Step
from lowgemm.model.problem import SIZE_CLASSES, Problem
from lowgemm.model.ranges import Range

# Sums that must outlast a slab of K wait in scratch, which limits the rows of a task.
_MAX_SUMS_BYTES = 2 << 20
MAX_COLUMNS = 2048
_TALL_BLOCK = 4096
_MAX_KEPT_BYTES = 5 << 20  # of packed rows of A

# More tasks even out the threads' work, but each one reads or packs B again. These were set by
# hand, on two threads, with `benchmarks/cliffs.py`.
_TASKS_PER_THREAD = {
    "tall": 16,  # B is packed once for all of a thread's rows, so short tasks cost nothing
    "usual": 4,
    "sticky": 2,  # tasks that changed hands would lose their packed rows, or their cache lines
    "deep": 1,  # each task packs B anew for every slab, which few rows cannot pay for twice
}
_TALL_ROWS = 512
# Up to this depth, and from these rows, fusing the epilogue gains enough to be worth compiling.
_FUSED_GROUPS, _FUSED_ROWS = 256, 256
_UNPACKING_CYCLES = (0.5, 1.5)  # for each vector, as counted: in the tile, and through scratch
_ROW_WEIGHT_IF_TALL = 8
_WORD_STEPS = (8, 4, 2, 1)  # they are unrolled, and more would gain under 5%


class Tiled(CpuKernel):
    method = "tiled"
    reads_packed = True
    sources: ClassVar[tuple[str, ...]] = ("strided", "windows")
    deepest = 1 << 20  # of a slab
    unpacks_in_tile = fuses = True

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return True

    def layout_refusal(self, problem: Problem) -> str | None:
        allowed, found = self.dot.b_values, problem.spans[1]
        if allowed and not (found and allowed.holds(found)) and problem.stored not in BYTE_SAFE:
            return "needs an operand of 7 bits, and a product large enough to scan it"
        return None

    def fits_packed(self, problem: Problem) -> bool:
        """Floats need no column sums, so they can also cut another dot's groups into their own."""
        dot, source = self.dot, panels.storage_for(problem).dot
        alike = (dot.lanes, dot.columns) == (source.lanes, source.columns)
        regroups = dot.sums.is_float and alike and source.group % dot.group == 0
        return regroups or super().fits_packed(problem)

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        """The less is added to A to make it unsigned, the more steps fit int16."""
        (a, b), span = super().readers(problem), problem.spans[0]
        if self.dot.b_values and span and not (a.shift or a.magnitudes):
            a = replace(a, values=I8, lift=-span.low)
        return a, b

    def _steps(self, problem: Problem) -> int:
        """How many the tile can add up in int16."""
        if not self.dot.b_values:
            return 1
        a, (a_span, b_span) = self.readers(problem)[0], problem.spans
        greatest = a_span.high + a.lift if a_span and a.lift is not None else 255
        stored = problem.stored if problem.stored and problem.stored.is_sub_byte else I8
        each = 2 * min(x.magnitude for x in (b_span, Range.of_format(stored)) if x)
        steps = (2**15 - 1) // max(greatest * each, 1)
        if problem.stored == SMALL_QUADS:
            steps = max(steps, 2)
        return next(x for x in _WORD_STEPS if x <= max(steps, 1))

    def panel_reader(self, problem: Problem) -> PanelReader | None:
        """For a packed B that takes more than one instruction to turn into a factor."""
        if not problem.packed:
            return None
        storage, result = panels.storage_for(problem), self.readers(problem)[1].result
        is_plain = storage.unit == self.dot.group and storage.format not in TINY_FLOATS
        return None if is_plain else PanelReader(storage, self.dot, result)

    def copies_b(self, problem: Problem) -> bool:
        """Whether the tile reads B from scratch. Many rows pay for unpacking it only once."""
        few = problem.m <= min(MOST_ROWS, self.dot.rows) and not self.dot.own_tile
        expands = self.panel_reader(problem) and not (few and self.unpacks_in_tile)
        return bool(expands) or not problem.packed

    def a_in_place(self, problem: Problem) -> bool:
        dot, (a, _) = self.dot, self.readers(problem)
        readable = Order.of_rows(problem.a) is Order.ALONG_LINES and not problem.b_zero
        readable &= problem.source == STRIDED
        readable &= a.stored.itemsize == a.result.itemsize and not (dot.by_lane or dot.own_tile)
        has_spare_pipes = host.has_spare_vector_pipes() and self._steps(problem) == 1
        converts = bool(a.offset or a.is_encoded) and not has_spare_pipes
        converts |= bool(a.shift or a.magnitudes)
        return readable and not (converts and problem.n > 2 * dot.columns)

    def _is_triangular(self, problem: Problem) -> bool:
        """Mirroring an element costs about what 64 products do, so K must be deep enough."""
        large = problem.m > 2 * self.dot.columns and problem.k >= 32 * self.dot.group
        return problem.symmetric and large and problem.out.across == Step.UNIT

    def multiplying_cycles(self, problem: Problem) -> float:
        vectors, groups = ceil_div(problem.n, self.dot.lanes), ceil_div(problem.k, self.dot.group)
        return self.dot.step_cycles(problem.m, vectors) * groups / word_speed(self._steps(problem))

    def buffers(self, problem: Problem, driver: TiledDriver, band: int) -> dict[str, int]:
        """The bytes of those that not every method has."""
        stride = padded_stride(self.line_bytes(problem, self.block(problem)[0]))
        source = self.source(problem, self.dot.by_lane)
        band_bytes = round_up(band, self.dot.lanes) * stride
        return {"for_source": source.scratch_bytes(driver.pack_a, band_bytes)}

    def _packing_a(self, problem: Problem) -> cost.Packing:
        if problem.source != STRIDED:
            return cost.pack_windows(self.dot, problem)
        pack = cost.pack_panels if self.dot.by_lane else cost.pack_lines
        return pack(self.target, self.dot, problem.a, problem.m, problem.k)

    def _packing_b(self, problem: Problem) -> cost.Packing:
        return cost.pack_panels(self.target, self.dot, problem.b.transposed(), problem.n, problem.k)

    def _short_groups(self, problem: Problem) -> int:
        if problem.packed:
            return 0
        return cost.short_groups(self.dot, problem.b.transposed(), problem.n, problem.k)

    def repeated_cycles(self, problem: Problem) -> float:
        one_panel = problem.n <= self.dot.columns and not problem.packed
        return self._packing_b(problem).cycles * one_panel

    def cycles(self, problem: Problem) -> float:
        dot, m, n = self.dot, problem.m, problem.n
        strips, vectors = ceil_div(m, dot.rows), ceil_div(n, dot.lanes)
        across = ceil_div(vectors, dot.vectors)
        cycles = COSTS.tiled + self.multiplying_cycles(problem)
        cycles += COSTS.tiled_tile * strips * across
        cycles += COSTS.tiled_store * m * vectors * dot.registers
        if vectors == 1 and self.a_in_place(problem):  # each broadcast serves only one multiply
            flips = self.readers(problem)[0].offset
            each = COSTS.tiled_flipped_broadcast if flips else COSTS.tiled_broadcast
            cycles += each * m * ceil_div(problem.k, dot.group)
        if problem.k % dot.group:  # the last band is copied, and B is packed with masks
            cycles += COSTS.tiled_ragged_row * min(m, 256) + COSTS.tiled_ragged_vector * vectors
        if self._is_triangular(problem):
            cycles *= 0.5 + 0.5 * dot.columns / n
        if not problem.packed:
            cycles += self._packing_b(problem).cycles
        elif self.panel_reader(problem):
            unpacked = vectors * ceil_div(problem.k, dot.group)
            cycles += unpacked * _UNPACKING_CYCLES[self.copies_b(problem)]
        if not self.a_in_place(problem):
            cycles += self._packing_a(problem).cycles
        return cycles + (cost.epilogue(dot, problem) if epilogue.is_needed(problem, dot) else 0)

    def line_bytes(self, problem: Problem, depth: int) -> int:
        """Of a packed row of A."""
        length = self.source(problem, self.dot.by_lane).line_length(depth)
        return length * self.readers(problem)[0].result.itemsize

    def block(self, problem: Problem) -> tuple[int, int]:
        """The depth and the columns of a block of B, which fills half of L2.

        A deep one saves passes over the sums. A wide one saves passes over A, and reads a row-major
        B in longer runs, which matters most with few rows.
        """
        dot, b = self.dot, self.readers(problem)[1]
        stored = b.result if self.copies_b(problem) else panels.storage_for(problem).format
        room = host.caches().l2 // 2 // stored.itemsize
        if problem.m <= dot.rows and self._short_groups(problem):  # it is read back only once
            room = host.caches().l1 // 3
        across = 4  # panels
        if not self.copies_b(problem) and problem.m <= 2 * dot.rows:
            across = 1  # nothing is reused, so they pass whole, as they are stored
        elif not problem.packed and problem.m <= 128 and self._packing_b(problem).order.is_across:
            across = 16
        widest = fit(problem.n, across * dot.columns, dot.columns)
        deepest = min(room // widest, dot.max_steps * dot.group, self.deepest)
        unit = panels.storage_for(problem).unit if problem.packed else 1
        depth = fit(problem.k, deepest, max(dot.elements, unit))
        columns = max(min(room // depth, MAX_COLUMNS), self._panels(problem) * dot.columns)
        return depth, fit(problem.n, columns, dot.columns)

    def _panels(self, problem: Problem) -> int:
        """That the tile takes at once."""
        in_place = not self.copies_b(problem) and problem.source == STRIDED
        return panels_for(self.dot, problem.m) if in_place else 1

    def _kept_rows(self, problem: Problem) -> int:
        """How many packed rows of A serve all blocks of B, or 0 if that would save nothing.

        B is then packed again for each such block of rows.
        """
        depth, columns = self.block(problem)
        if self.a_in_place(problem) or self._is_triangular(problem):
            return 0
        slabs = ceil_div(max(problem.k, 1), depth)
        rows = _MAX_KEPT_BYTES // (slabs * padded_stride(self.line_bytes(problem, depth)))
        pays = problem.n > columns and rows >= 2 * columns and problem.k < SIZE_CLASSES[-1]
        return rows * pays

    def block_bytes(self, problem: Problem) -> int:
        """Of a block of B in scratch."""
        size = self.readers(problem)[1].result.itemsize
        return (math.prod(self.block(problem)) * size + self.dot.overrun) * self.copies_b(problem)

    def _sums_bytes(self, problem: Problem) -> int:
        return padded_stride(self.block(problem)[1] * self.dot.sums.itemsize)

    def band(self, problem: Problem, driver: TiledDriver) -> int:
        """Its sums and its copy of A stay in L1, but transposing takes whole cache lines of A."""
        dot, line_bytes = self.dot, self.line_bytes(problem, self.block(problem)[0])
        if driver.pack_a.order.is_across:
            return fit(problem.m, 96, math.lcm(dot.rows, dot.lanes))
        row_bytes = self._sums_bytes(problem) * bool(driver.epilogue) + padded_stride(line_bytes)
        return max(2 * dot.rows, fit(problem.m, host.caches().l1 // 2 // row_bytes, dot.rows))

    def schedule(self, problem: Problem) -> Schedule:
        dot, driver, (depth, columns) = self.dot, self.driver(problem), self.block(problem)
        band = self.band(problem, driver)

        # A very tall A passes once, in storage order, at the price of packing B for each block.
        # A shallow product is bound by its stores, so threads take whole rows of the result: side
        # by side, they would fault in the same pages and prefetch each other's cache lines.
        shallow = problem.k <= min(32 * dot.group, problem.m) and problem.m > 16
        cheap = problem.packed or 4 * self._packing_b(problem).cycles < self.cycles(problem)
        shallow &= cheap and not driver.triangular
        rows_first = (problem.m == SIZE_CLASSES[-1] or shallow) and problem.n > columns
        rows, summed, lines = round_up(_TALL_BLOCK, band) if rows_first else UNLIMITED, band, band
        if problem.k > depth:
            rows = summed = fit(problem.m, _MAX_SUMS_BYTES // self._sums_bytes(problem), band)
        if driver.keeps_a:
            rows = fit(problem.m, min(rows, self._kept_rows(problem)), band)
            rows_first, lines = True, rows * ceil_div(max(problem.k, 1), depth)
        scratch = lay_out_scratch(
            dot,
            rows=summed,
            columns=columns,
            lines=lines,
            line_bytes=self.line_bytes(problem, depth),
            b=self.block_bytes(problem),
            has_sums=bool(driver.epilogue),
            **self.buffers(problem, driver, band),
        )

        tall = problem.k <= depth and problem.m > _TALL_ROWS and not (driver.keeps_a or shallow)
        sticky = shallow or driver.keeps_a or driver.triangular
        deep = problem.k > depth and problem.n <= columns and problem.m <= _TALL_ROWS
        cases = {"deep": deep and not problem.packed, "tall": tall, "sticky": sticky, "usual": True}
        mirror = Mirror(self.target, dot, None, False, problem.out.format.itemsize)
        return Schedule(
            driver=driver,
            scratch=scratch,
            mc=rows,
            nc=columns,
            kc=depth,
            mr=dot.rows,
            nr=dot.columns,
            band=band,
            tasks_per_thread=_TASKS_PER_THREAD[next(filter(cases.get, cases))],
            row_weight=MAX_COLUMNS if shallow else _ROW_WEIGHT_IF_TALL if tall else 1,
            rows_first=rows_first,
            triangular=driver.triangular,
            mirror=mirror if driver.triangular and problem.stores else None,
        )

    def _fused(self, problem: Problem, tile: Tile, finish: Epilogue | None) -> FusedTiles | None:
        dot, is_one_slab = self.dot, problem.k <= self.block(problem)[0]
        pays = problem.k <= _FUSED_GROUPS * dot.group and problem.m >= _FUSED_ROWS
        if not (finish and pays and is_one_slab and self.fuses and problem.stores):
            return None
        if dot.own_tile or dot.registers > 1 or finish.settle or self._is_triangular(problem):
            return None
        parts = replace(tile, folds=False, prefetches=False), replace(finish, folded=False)
        return FusedTiles(self.target, parts)

    def driver(self, problem: Problem) -> TiledDriver:
        target, dot, (a, b) = self.target, self.dot, self.readers(problem)
        in_place = self.a_in_place(problem)
        finish = None
        pack_b = None
        expand = None
        storage, from_panel = None, Reader.plain(b.result)
        if problem.packed:
            storage = panels.storage_for(problem)
            if not (reader := self.panel_reader(problem)):
                kept = panels.element_format(storage.format)
                from_panel = Reader(kept, kept, b.result)
            elif self.copies_b(problem):
                expand = ExpandPanel(target, reader)
        else:
            summing = bool(a.offset or problem.a_zero)
            order = self._packing_b(problem).order
            pack_b = PackPanels(target, dot, b, order, summing, self._short_groups(problem))
        # Where the tile converts A itself, the rare copy of A must leave it unconverted.
        to_band = Reader.plain(I8 if a.is_encoded else a.stored) if in_place else a
        pack_a = self.source(problem, dot.by_lane).packer(to_band, self._packing_a(problem).order)
        keeps = bool(self._kept_rows(problem))
        # Multiplies hide L3's latency in a tile. A copy has none, so it prefetches from L3 too.
        far = is_far(problem.m, problem.k, a.stored.itemsize * (1 if in_place else 8))
        prefetches = keeps or (far and pack_a.order is Order.ALONG_LINES)
        from_band = a if in_place else Reader.plain(a.result)
        folds = bool(a.offset) and not is_widened(dot)  # the correction would not fit int32
        tile = Tile(target, dot, from_band, from_panel, folds=folds, prefetches=prefetches)
        tile = replace(tile, panels=self._panels(problem), steps=self._steps(problem))
        if (reader := self.panel_reader(problem)) and not expand:
            tile = UnpackingTile(**vars(tile), panel=reader, height=max(problem.m, 1))
        if epilogue.is_needed(problem, dot):
            finish = Epilogue.of(target, problem, dot, a_offset=a.offset, folded=folds)
        # A deep tile can afford a call of its own, and its stores then drain under the next tile.
        triangular = self._is_triangular(problem)
        drains = problem.k >= 32 * dot.group and problem.stores and problem.out.format.itemsize > 1
        drains &= tile.panels == 1
        return TiledDriver(
            target=target,
            dot=dot,
            epilogue=finish,
            accumulate=problem.accumulate,
            tile=tile,
            pack_a=pack_a,
            pack_b=pack_b,
            storage=storage,
            expand=expand,
            a_in_place=in_place,
            keeps_a=keeps,
            a_is_memory=problem.source == STRIDED,
            a_offset=a.offset,
            finishes_tiles=finish is not None and (triangular or drains),
            strip_unit=dot.strip_unit,
            fused=self._fused(problem, tile, finish),
            triangular=triangular,
        )
