"""Attention's products for many queries: keys and values are packed, for the usual tiles."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.attention.driver import AttentionDriver, Band, Block, Buffers
from lowgemm.cpu.attention.softmax import Rows
from lowgemm.cpu.codegen import Value
from lowgemm.cpu.isa.base import TileCall
from lowgemm.cpu.methods.driver import Task
from lowgemm.cpu.methods.tile import Onward, Tile, strips
from lowgemm.cpu.operands.packing import Lines, PackLines, PackPanels


@dataclass(frozen=True)
class TiledAttention(AttentionDriver):
    pack_queries: PackLines | None
    pack_keys: PackPanels
    pack_values: PackPanels
    score_tile: Tile
    weigh_tile: Tile
    query_offset: int

    def prepare_queries(self, task: Task, at: Buffers, queries: Lines, scale: Value) -> None:
        assert self.pack_queries
        task.pack(
            self.pack_queries, queries, at.queries, at.query_stride, at.key_sums, task.whole_depth()
        )

    def prepare_block(self, task: Task, at: Buffers, block: Block) -> None:
        self.to_panels(task, at, self.pack_keys, block.keys, at.keys)
        self.to_panels(task, at, self.pack_values, block.values, at.values)

    def to_panels(
        self, task: Task, at: Buffers, packer: PackPanels, lines: Lines, to: Value
    ) -> None:
        stride = self._line_bytes(lines) * self.dot.columns
        task.pack(packer, lines, to, stride, at.key_sums, task.whole_depth())

    def _line_bytes(self, lines: Lines) -> Value:
        return lines.depth.round_up(self.dot.group) * self.score_tile.b.stored.itemsize

    def score(self, task: Task, at: Buffers, block: Block, band: Band) -> None:
        # A panel is laid out for its width, so it is taken whole.
        keys = block.keys._replace(lines=band.keys.round_up(self.dot.columns).min(block.keys.lines))
        queries = Rows(at.queries + band.row * at.query_stride, at.query_stride)
        self._multiply(
            task,
            at,
            self.score_tile,
            band,
            queries,
            keys._replace(origin=at.keys),
            keys.depth,
            Rows(at.scores, at.score_stride),
        )

    def weigh(self, task: Task, at: Buffers, block: Block, band: Band, weights: Rows) -> None:
        values = block.values._replace(origin=at.values)
        self._multiply(
            task,
            at,
            self.weigh_tile,
            band,
            weights,
            values,
            band.keys,
            Rows(at.sums, at.sums_stride),
        )

    def _multiply(
        self,
        task: Task,
        at: Buffers,
        tile: Tile,
        band: Band,
        a: Rows,
        b: Lines,
        depth: Value,
        to: Rows,
    ) -> None:
        """Each panel stays in L1 while the band's strips pass it."""
        f, dot = task.f, self.dot
        with f.loop(0, b.lines, dot.columns) as column:
            for row, height in strips(f, band.rows, dot.rows, dot.strip_unit, joined=band.rows > 0):
                call = TileCall(
                    rows=height,
                    columns=(b.lines - column).min(dot.columns),
                    depth=depth,
                    a=a.at(row),
                    a_stride=a.stride,
                    panel=b.origin + column * self._line_bytes(b),
                    sums=to.at(row, column),
                    sums_stride=to.stride,
                    add=f.constant(0),
                    column_sums=at.key_sums + column * dot.line_sums.itemsize,
                    weight=f.constant(-self.query_offset),
                )
                f.run(tile, t=call, onward=Onward.single(f))
