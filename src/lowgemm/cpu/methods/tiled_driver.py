"""The driver of the tiled method: bands of rows of A pass a block of B's panels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.codegen import FLAG, Function, Value
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, TileCall
from lowgemm.cpu.methods.driver import Driver, Slab, Task
from lowgemm.cpu.methods.fused import FusedTiles
from lowgemm.cpu.methods.schedule import ceil_div
from lowgemm.cpu.methods.tile import Onward, Tile, strips
from lowgemm.cpu.operands import panels
from lowgemm.cpu.operands.packing import Lines, Pack, PackPanels
from lowgemm.cpu.operands.unpacking import ExpandPanel

_LOOKAHEAD = 24  # rows; hardware alone does not keep up with several slow streams


class BlockOfB(NamedTuple):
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
    storage: panels.Storage | None  # of such a B
    expand: ExpandPanel | None  # where the tile does not read it as it is stored
    a_in_place: bool
    keeps_a: bool  # whether a thread keeps all its packed rows for its next task
    a_is_memory: bool  # whether its rows have addresses that can be prefetched
    a_offset: int
    finishes_tiles: bool  # as opposed to whole bands
    strip_unit: int
    fused: FusedTiles | None
    triangular: bool  # whether tiles below the diagonal are left out

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        zero, height = f.constant(0), task.current.band
        if self.triangular:
            task.rows = task.rows.min(task.block.column + task.columns - task.block.row)
        copies = task.has_other_rows(item) if self.keeps_a else f.constant(1, FLAG)
        for slab in self.slabs(task):
            b = self.block_of_b(task, item, slab)
            block = task.patch(item)._replace(column_sums=b.sums)
            with f.loop(0, task.rows, height) as first:
                # With one slab, every band uses the same few rows of scratch.
                kept = (task.k > task.kc).select(first, 0) if self.epilogue else first
                rows = (task.rows - first).min(height)
                band = block.part(self.dot, kept, rows, zero, task.columns)._replace(row=first)
                if self.keeps_a:
                    row_terms = task.row_terms + first * self.dot.line_sums.itemsize
                    band = band._replace(row_terms=row_terms)
                task.report(rows * task.columns * (1 + self.triangular), slab.depth)
                a = self.band_of_a(f, task, item, slab, band, copies)
                if self.fused:
                    band, a = self._fuse(f, task, item, slab, band, a, b)
                with f.when(band.rows > 0):
                    self._multiply_band(f, task, item, slab, band, a, b, copies)
                    if not self.finishes_tiles:
                        with f.when(slab.last):
                            task.finish(item, band)

    def _fuse(
        self,
        f: Function,
        task: Task,
        item: Value,
        slab: Slab,
        band: Patch,
        a: tuple[Value, Value],
        b: BlockOfB,
    ) -> tuple[Patch, tuple[Value, Value]]:
        """Returns the rest of the band, and its rows of A."""
        assert self.fused
        dot, zero = self.dot, f.constant(0)
        rows = (band.columns % dot.lanes).eq(0).select(band.rows - band.rows % dot.rows, 0)
        with f.when(rows > 0):
            call = TileCall(
                rows, band.columns, slab.depth, *a, b.first, band.sums, zero, zero, b.sums, zero
            )
            ahead = self.ahead(task, task.rows_of_a(item, slab, band.row, rows), band.columns)
            onward = Onward(b.column_bytes * dot.columns, *ahead, unwanted=zero)
            place = {"job": task.job, "block": task.block, "item": item, "patch": band}
            f.run(self.fused, t=call, onward=onward, **place)
        rest = band.part(dot, rows, band.rows - rows, zero, band.columns)
        return rest, (a[0] + rows * a[1], a[1])

    def slabs(self, task: Task) -> Iterator[Slab]:
        return task.slabs()

    def _multiply_band(
        self,
        f: Function,
        task: Task,
        item: Value,
        slab: Slab,
        band: Patch,
        rows_of_a: tuple[Value, Value],
        b: BlockOfB,
        copies: Value,
    ) -> None:
        dot, (a, a_stride) = self.dot, rows_of_a
        weight = slab.last.select(-self.a_offset, 0)
        # One call takes a row of tiles, or a column of them where rows would be very short work.
        few = (slab.depth <= 16 * dot.group).select(3, 1) * dot.columns
        joined = None if self.finishes_tiles or self.triangular else band.columns <= few
        for row, height in strips(f, band.rows, dot.rows, self.strip_unit, joined):
            below = f.constant(0)  # columns that lie under the diagonal
            if self.triangular:
                below = (task.block.row + band.row + row - task.block.column).max(0)
            start = below // dot.columns * dot.columns
            strip = task.rows_of_a(item, slab, band.row + row, height)
            if self.keeps_a:
                packed = (a + row * a_stride, a_stride, f.constant(self.tile.a.stored.itemsize))
                strip = Lines._make(
                    [*map((copies & self.a_is_memory).select, strip, packed), *strip[3:]]
                )
            ahead, ahead_stride, pace = self.ahead(task, strip, band.columns - start)
            done = f.variable(start)
            with f.repeat() as leave_if:
                column = done.get()
                left = band.columns - column
                leave_if(left <= 0)
                single = (height > dot.rows) | self.finishes_tiles
                most = single.select(dot.columns, left - left % dot.columns)
                width = (left < dot.columns).select(left, most)
                tile = band.part(dot, row, height, column, width)
                call = TileCall(
                    rows=height,
                    columns=width,
                    depth=slab.depth,
                    a=a + row * a_stride,
                    a_stride=a_stride,
                    panel=b.at(dot, column, width.min(dot.columns)),
                    sums=tile.sums,
                    sums_stride=tile.sums_stride,
                    add=task.adds_to_sums(slab),
                    column_sums=b.starts + column * dot.line_sums.itemsize,
                    weight=weight,
                )
                onward = Onward(
                    panel_stride=b.column_bytes * dot.columns,
                    ahead=ahead + (column - start) // dot.columns * ahead_stride,
                    ahead_stride=ahead_stride,
                    pace=pace,
                    unwanted=(below - column).max(0),
                )
                f.run(self.tile, t=call, onward=onward)
                if self.finishes_tiles:
                    with f.when(slab.last):
                        task.finish(item, tile)
                done.set(column + width)

    def ahead(self, task: Task, strip: Lines, columns: Value) -> tuple[Value, Value, Value]:
        """The `Onward` fields by which a strip's tiles fetch a later strip of A between them."""
        dot, tiles = self.dot, columns.ceil_div(self.dot.columns)
        distance = _LOOKAHEAD if self.a_in_place else task.current.band
        each = task.f.constant(1)  # rows for a tile; if several, they are taken to be contiguous
        for count in range(dot.rows - 1, 0, -1):
            each = (tiles <= count).select(ceil_div(dot.rows, count), each)
        first = strip.origin + strip.line_stride * distance
        return first, strip.line_stride * each, strip.depth_stride * each

    def block_of_b(self, task: Task, item: Value, slab: Slab) -> BlockOfB:
        dot, source, start = self.dot, task.columns_of_b(item, slab), task.block.column
        size = self.tile.b.stored.itemsize
        if self.pack_b is None:
            stored = self.stored_block(task, item, slab)
            return self._expanded(task, source, stored) if self.expand else stored
        column_bytes = slab.depth.round_up(dot.group) * size
        with task.unless_just_packed(source, start):
            stride = column_bytes * dot.columns
            task.pack(self.pack_b, source, task.packed_b, stride, task.column_sums, slab)
        return BlockOfB(task.packed_b, column_bytes, task.f.constant(0), *[task.column_sums] * 2)

    def stored_block(self, task: Task, item: Value, slab: Slab) -> BlockOfB:
        """Of a B that was packed ahead of time."""
        assert self.storage
        storage, matrix = self.storage, task.columns_of_b(item, slab).origin
        column_bytes, start = storage.column_bytes(task.k), task.block.column
        first = matrix + panels.offset(storage.dot, task.job.n) + start * column_bytes
        sums = matrix + start * storage.dot.line_sums.itemsize
        return BlockOfB(first, column_bytes, storage.column_bytes(slab.start), sums, sums)

    def _expanded(self, task: Task, source: Lines, stored: BlockOfB) -> BlockOfB:
        assert self.expand and self.storage  # noqa: PT018
        f, dot, depth = task.f, self.dot, source.depth
        column_bytes = depth.round_up(self.storage.unit) * self.tile.b.stored.itemsize
        with task.unless_just_packed(source, task.block.column):
            with f.loop(0, task.columns, dot.columns) as column:
                width, to = (task.columns - column).min(dot.columns), column * column_bytes
                panel, vectors = stored.at(dot, column, width), width.ceil_div(dot.lanes)
                f.run(self.expand, panel=panel, vectors=vectors, depth=depth, to=task.packed_b + to)
        return stored._replace(
            first=task.packed_b, column_bytes=column_bytes, skipped=f.constant(0)
        )

    def band_of_a(
        self, f: Function, task: Task, item: Value, slab: Slab, band: Patch, copies: Value
    ) -> tuple[Value, Value]:
        """Its first row and their stride: in place if that is possible, and else a copy."""
        source, to = task.rows_of_a(item, slab, band.row, band.rows), task.packed_a
        if self.keeps_a:
            earlier = slab.start // task.kc * task.current.mc
            to += (earlier + band.row) * task.line_stride
        if self.a_in_place:
            # The tile reads past a ragged row's end. That stays inside A if later rows lie above.
            later = (task.job.m - (task.block.row + band.row + band.rows)) * source.line_stride
            ragged = (slab.depth % self.dot.group).ne(0)
            reaches_out = later < self.dot.group * self.tile.a.stored.itemsize
            copies = ragged & (reaches_out | self.dot.needs_zeros)
        with f.when(copies):
            self.copy_band(task, source, to, band.row_terms, slab)
        if not self.a_in_place:
            return to, task.line_stride
        return copies.select(to, source.origin), copies.select(task.line_stride, source.line_stride)

    def copy_band(self, task: Task, source: Lines, to: Value, sums: Value, slab: Slab) -> None:
        stride = task.line_stride * (self.dot.rows if self.dot.by_lane else 1)
        task.pack(self.pack_a, source, to, stride, sums, slab)
