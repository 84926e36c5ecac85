"""The method for convolutions whose windows overlap: the tile reads them in place.

Each row of the image is staged once, padded and in the dot's type, so that all windows lie
alike. The tile then finds a group of K at its window's address plus an offset from a table. Copying
out each window instead, as `tiled` does, writes every pixel nine times for 3 x 3.

A *run* is a part of a window that is contiguous: a row, or one pixel if the window is dilated. A
first layer's runs, of three channels a pixel, end in mid-group. B is then packed with each run
padded to whole groups, so that whatever follows a run in the image is multiplied by zero.
"""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import Structure, c_int64, c_void_p, sizeof
from dataclasses import dataclass, replace
from typing import Annotated, Any

from lowgemm.cpu import host
from lowgemm.cpu.abi import Image
from lowgemm.cpu.codegen import (
    CACHE_LINE,
    POINTER,
    Address,
    Function,
    Ref,
    Routine,
    Value,
    Variable,
)
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot, Isa, TileCall
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.driver import Slab, Task
from lowgemm.cpu.methods.schedule import Schedule, ceil_div, fit
from lowgemm.cpu.methods.tile import Onward, Tile
from lowgemm.cpu.methods.tiled import MAX_COLUMNS, Tiled
from lowgemm.cpu.methods.tiled_driver import BlockOfB, TiledDriver
from lowgemm.cpu.operands.packing import Destination, Lines, Order, PackLines
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.windows import Stretch, run_pixels, stretches
from lowgemm.model.formats import BITS, I32, I64
from lowgemm.model.problem import Problem

# Staging starts over once it holds this many windows' heights of rows. Each new start copies some
# rows again, and more rows would take the cache from B.
_HEIGHTS = 4
_MOST_BYTES = 2 << 20  # of staged rows
_STAGING_CYCLES, _WINDOW_CYCLES = 2, 1  # as counted: for each vector, and for each address


class _Staging(Structure):
    """The rows that a thread has staged. The last of them are consecutive rows of one image."""

    _fields_ = (("size", c_int64), ("origin", c_void_p), ("next_row", c_int64), ("zero", c_int64))


def _row_bytes(sizes: Ref, itemsize: int) -> Value:
    reach = (sizes.window[1] - 1) * sizes.dilation[1] + 1
    pixels: Value = (sizes.shape[2] - 1) * sizes.stride[1] + reach
    return (pixels * itemsize * sizes.f.value(sizes.channels)).round_up(CACHE_LINE)


@dataclass(frozen=True)
class StageRows(Routine):
    """Stages what a band of windows still lacks, and writes each window's address to `table`."""

    copy: PackLines

    def emit(
        self,
        f: Function,
        image: Annotated[Ref, Image],
        window: Value,
        count: Value,
        state: Annotated[Ref, _Staging],
        rows: Address,
        table: Address,
    ) -> None:
        sizes, reader = image.sizes, self.copy.reader
        row_bytes = _row_bytes(sizes, reader.result.itemsize)
        reach = (sizes.window[0] - 1) * sizes.dilation[0] + 1
        pixel = sizes.channels * reader.result.itemsize
        with f.when(state.size >= reach * _HEIGHTS):
            state.size = f.constant(0)
        for x in stretches(f, image, reader.stored, window, count):
            goes_on = state.origin.eq(x.origin) & state.zero.eq(x.zero) & (state.size > 0)
            goes_on &= (x.top <= state.next_row) & (x.top + reach >= state.next_row)
            with f.loop(goes_on.select(state.next_row, x.top), x.top + reach) as y:
                self._stage(f, image, x, y, rows + state.size * row_bytes, row_bytes)
                state.size += 1
            state.origin, state.next_row, state.zero = x.origin, x.top + reach, x.zero
            first = rows + (state.size - reach) * row_bytes + (x.left + sizes.before[1]) * pixel
            lanes, step = self.target.vector_bytes // 8, sizes.stride[1] * pixel
            addresses = f.variable(f.constant(range(lanes)) * step + first.to(I64))
            with f.loop(0, x.size, lanes) as i:
                f.store(table + (x.first + i) * 8, addresses.get())
                addresses.set(addresses + step * lanes)

    def _stage(
        self, f: Function, image: Ref, x: Stretch, y: Value, to: Value, nbytes: Value
    ) -> None:
        sizes, reader, pitch = image.sizes, self.copy.reader, image.strides[2]
        padding = reader.convert(f, x.padding(reader.stored).splat(self.copy.dot.elements))
        channels, pixel = sizes.channels, sizes.channels * reader.result.itemsize
        start = (sizes.before[1] * pixel).min(nbytes)
        width = ((y >= 0) & (y < sizes.image[1])).select(sizes.image[2], 0)
        width = width.min((nbytes - start) // pixel)
        with f.loop(0, start, padding.nbytes) as offset:
            f.store(to + offset, padding)
        joined = pitch.eq(channels * reader.stored.itemsize)
        unit = f.constant(reader.stored.itemsize)
        shape = joined.select(1, width), channels * joined.select(width, 1)
        where = Destination._make([to + start, pixel, to, 0, to, to])
        f.run(
            self.copy, lines=Lines(x.origin + y * image.strides[1], pitch, unit, *shape), to=where
        )
        with f.loop(start + width * pixel, nbytes, padding.nbytes) as offset:
            f.store(to + offset, padding)


@dataclass(frozen=True)
class WindowTile(Tile):
    """Its A is a table of the windows' addresses, and `ahead` one of the offsets of K's groups."""

    def sum(
        self, f: Function, t: TileCall, onward: Onward, height: int, accs: list[list[Variable]]
    ) -> None:
        windows: Any = [f.load(t.a + 8 * row, POINTER) for row in range(height)]
        super().sum(f, t._replace(a=windows, a_stride=onward.ahead), onward, height, accs)

    def factors(self, f: Function, t: Any, height: int, k: Value) -> Iterator[Value]:
        offset = f.load(t.a_stride + k * (I32.itemsize // self.dot.group), I32).to(I64)
        return (self.a.broadcast(f, self.dot, window + offset) for window in t.a)


@dataclass(frozen=True)
class ImplicitDriver(TiledDriver):
    """A line of its scratch holds a window's address. `for_method` has the staging and offsets."""

    stage: StageRows

    def _runs(self, task: Task) -> tuple[Value, Value, Value]:
        """Their pixels, their length, and their number."""
        sizes = Ref(task.f, task.job.for_source, Image).sizes
        length = run_pixels(sizes) * sizes.channels
        return run_pixels(sizes), length, task.k // length

    def slabs(self, task: Task) -> Iterator[Slab]:
        f, dot, sizes = task.f, self.dot, Ref(task.f, task.job.for_source, Image).sizes
        (pixels, length, runs), size = self._runs(task), self.tile.a.stored.itemsize
        Ref(f, task.for_method, _Staging).size = f.constant(0)
        with f.when(task.is_threads_first()):
            entry = f.variable(task.for_method + sizeof(_Staging))
            row_bytes = _row_bytes(sizes, size)
            with f.loop(0, sizes.window[0]) as y, f.loop(0, sizes.window[1], pixels) as x:
                first = (
                    y * sizes.dilation[0] * row_bytes
                    + x * sizes.dilation[1] * sizes.channels * size
                )
                with f.loop(0, length, dot.group) as k:
                    f.store(entry, (first + k * size).to(I32))
                    entry.set(entry + I32.itemsize)
        yield task.whole_depth()._replace(depth=runs * length.round_up(dot.group))

    def block_of_b(self, task: Task, item: Value, slab: Slab) -> BlockOfB:
        if self.pack_b is None:
            return super().block_of_b(task, item, slab)
        f = task.f
        dot = self.dot
        b = task.columns_of_b(item, slab)
        _, length, runs = self._runs(task)
        size, sums = self.tile.b.stored.itemsize, task.column_sums
        block = BlockOfB(task.packed_b, slab.depth * size, f.constant(0), sums, sums)
        with task.unless_just_packed(b, task.block.column):
            with f.loop(0, task.columns, dot.columns) as column, f.loop(0, runs) as run:
                width = (task.columns - column).min(dot.columns)
                origin = b.origin + column * b.line_stride + run * length * b.depth_stride
                skipped = run * length.round_up(dot.group) * size
                to = block._replace(skipped=skipped).at(dot, column, width)
                lines = b._replace(origin=origin, lines=width, depth=length)
                terms = sums + column * dot.line_sums.itemsize
                task.pack(self.pack_b, lines, to, skipped, terms, slab._replace(resume=run))
        return block

    def band_of_a(
        self, f: Function, task: Task, item: Value, slab: Slab, band: Patch, copies: Value
    ) -> tuple[Value, Value]:
        element = task.rows_of_a(item, slab, band.row, band.rows).origin.to(I64)
        f.run(
            self.stage,
            image=task.job.for_source,
            window=element // (task.k * self.stage.copy.reader.stored.itemsize),
            count=band.rows,
            state=task.for_method,
            rows=task.for_source,
            table=task.packed_a,
        )
        return task.packed_a, f.constant(8)

    def ahead(self, task: Task, strip: Lines, columns: Value) -> tuple[Value, Value, Value]:
        return task.for_method + sizeof(_Staging), task.f.constant(0), task.f.constant(0)


class Implicit(Tiled):
    method = "implicit"
    sources = ("windows",)
    widens = unpacks_in_tile = False

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return (
            not (dot.by_lane or dot.own_tile)
            and dot.group <= I32.itemsize
            and BITS not in dot.takes
        )

    def _depth(self, problem: Problem) -> int:
        """With each run padded to whole groups."""
        window = problem.source.window
        return window.runs * round_up(window.run, self.dot.group)

    def _staged_bytes(self, problem: Problem, band: int) -> int:
        """Before a band, and for it: in the worst case, each of its stretches starts an image."""
        window, size = problem.source.window, self.readers(problem)[0].result.itemsize
        row_bytes = round_up(window.padded_width * window.channels * size, CACHE_LINE)
        heights = _HEIGHTS + min(band // window.least_windows_across + 2, band)
        return heights * window.reach[0] * row_bytes + 2 * CACHE_LINE

    def layout_refusal(self, problem: Problem) -> str | None:
        window, dot = problem.source.window, self.dot
        if problem.b_zero or not problem.k:
            return "takes no zero point for the filters, and needs a channel"
        if window.run % dot.group and (problem.packed or dot.needs_zeros):
            return "needs runs of whole groups, or plain filters of integers"
        panel = self._depth(problem) * dot.columns * self.readers(problem)[1].result.itemsize
        too_deep = (
            panel > host.caches().l2 * 2 // 3 or self._depth(problem) > dot.max_steps * dot.group
        )
        if too_deep or self._staged_bytes(problem, 2 * dot.rows) > _MOST_BYTES:
            return "keeps whole filters and rows of the image in cache, and these are too long"
        return super().layout_refusal(problem)

    def _packing_a(self, problem: Problem) -> cost.Packing:
        window = problem.source.window
        elements = window.stride[1] * min(window.stride[0], window.reach[0]) * window.channels
        each = _STAGING_CYCLES * elements / self.dot.elements + _WINDOW_CYCLES
        return cost.Packing(problem.m * each, Order.ALONG_LINES)

    def multiplying_cycles(self, problem: Problem) -> float:
        padding = self._depth(problem) / (problem.source.window.runs * problem.source.window.run)
        return super().multiplying_cycles(problem) * padding

    def line_bytes(self, problem: Problem, depth: int) -> int:
        return 0

    def block(self, problem: Problem) -> tuple[int, int]:
        depth, size = round_up(self._depth(problem), 32), self.readers(problem)[1].result.itemsize
        room = host.caches().l2 // 2 // (depth * size)
        return depth, fit(problem.n, min(room, MAX_COLUMNS), self.dot.columns)

    def _kept_rows(self, problem: Problem) -> int:
        return 0

    def band(self, problem: Problem, driver: TiledDriver) -> int:
        band, least = super().band(problem, driver), 2 * self.dot.rows
        while band > least and self._staged_bytes(problem, band) > _MOST_BYTES:
            band = fit(band, max(band // 2, least), self.dot.rows)
        return band

    def schedule(self, problem: Problem) -> Schedule:
        return super().schedule(replace(problem, k=self._depth(problem)))

    def buffers(self, problem: Problem, driver: TiledDriver, band: int) -> dict[str, int]:
        offsets = ceil_div(self._depth(problem), self.dot.group) * I32.itemsize
        return {
            "for_source": self._staged_bytes(problem, band),
            "for_method": sizeof(_Staging) + offsets,
        }

    def driver(self, problem: Problem) -> TiledDriver:
        plain, target, a = super().driver(problem), self.target, self.readers(problem)[0]
        copy = PackLines(target, self.dot, a, Order.ALONG_LINES, summing=False)
        readers = Reader.plain(a.result), plain.tile.b
        tile = WindowTile(
            target,
            self.dot,
            *readers,
            folds=plain.tile.folds,
            prefetches=False,
            steps=plain.tile.steps,
        )
        fields: dict[str, Any] = vars(plain) | {"tile": tile, "pack_a": copy}
        fields["fused"] = self._fused(problem, tile, plain.epilogue)
        return ImplicitDriver(**fields, stage=StageRows(target, copy))
