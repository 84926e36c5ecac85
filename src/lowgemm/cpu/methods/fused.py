"""Tiles whose sums are finished in registers, for products so shallow that finishing is costly.

The sums then make no trip through memory, and one tile's epilogue runs under the next one's
multiplies. But each pairing must be compiled anew. So this covers only strips of full height and
whole vectors, and the usual routines take the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.abi import BlockRef, JobRef
from lowgemm.cpu.codegen import Function, Routine, Span, Value, shuffles
from lowgemm.cpu.epilogue.routine import Epilogue, Finisher
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import TileCall
from lowgemm.cpu.methods.tile import Onward, Tile


@dataclass(frozen=True)
class FusedTiles(Routine):
    """Takes a whole patch, panel by panel. Its parts are generated into it, and not called."""

    parts: tuple[Tile, Epilogue]

    def emit(
        self,
        f: Function,
        t: TileCall,
        onward: Onward,
        job: JobRef,
        block: BlockRef,
        item: Value,
        patch: Patch,
    ) -> None:
        dot, finisher = self.parts[0].dot, Finisher(self.parts[1], f, job, block, item, patch)
        with f.loop(0, t.columns, dot.columns) as column:
            panel = t._replace(panel=t.panel + column // dot.columns * onward.panel_stride)
            vectors = (t.columns - column).min(dot.columns) // dot.lanes
            for width in f.switch(vectors, range(1, dot.vectors + 1)):
                self._panel(f, panel, onward, finisher, column, width)

    def _panel(
        self,
        f: Function,
        t: TileCall,
        onward: Onward,
        finisher: Finisher,
        column: Value,
        width: int,
    ) -> None:
        tile, dot = self.parts[0], self.parts[0].dot
        sizes = [size for size in (4, 2, 1) if width & size]  # a span has a power of two of lanes
        firsts = [sum(sizes[:i]) for i in range(len(sizes))]
        spans = (
            Span(column + v * dot.lanes, n * dot.lanes, None)
            for v, n in zip(firsts, sizes, strict=True)
        )
        columns, starts = [finisher.columns(span) for span in spans], [dot.zero(f)] * width
        if all(x.term is not None and x.term.format == starts[0].format for x in columns):
            starts = [
                v for x in columns if x.term is not None for v in shuffles.split(x.term, dot.lanes)
            ]
            columns = [x._replace(term=None) for x in columns]

        with f.loop(0, t.rows, dot.rows) as row:
            rows = tile.products(f, t._replace(a=t.a + row * t.a_stride), onward, dot.rows, starts)
            for i, sums in enumerate(rows):
                for first, size, x in zip(firsts, sizes, columns, strict=True):
                    finisher.finish(x, row + i, shuffles.concat(sums[first : first + size]))
