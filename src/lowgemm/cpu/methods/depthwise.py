"""The method for convolutions in which each filter reads one channel.

Lanes run across the channels, and a dot's group runs down the window. The tile walks along a row of
windows. It interleaves each column of pixels once, in registers, and multiplies it into every
window that holds it. So 3 x 3 takes three multiplies on VNNI, and widening each tap takes nine.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.abi import Image
from lowgemm.cpu.codegen import Address, Function, Ref, Routine, Span, Value, Variable, shuffles
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.cpu.methods.schedule import UNLIMITED, Schedule, ceil_div, fit, lay_out_scratch
from lowgemm.cpu.operands.packing import Order, PackPanels
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.windows import Stretch, stretches
from lowgemm.model.formats import BITS, I64, U64
from lowgemm.model.geometry import Slot, Step
from lowgemm.model.problem import Problem

_MOST_VECTORS = 12  # of channels in one task
_TALL_ROWS = 512
_UNROLLED_ROWS = 8  # of a window; a taller one takes them in a loop


class _Filters(NamedTuple):
    weights: Address  # as [column of the window][group of rows][channel][row]
    stride: Value  # from one group to the next
    zeros: Address  # the zero points, as sums


class _Row(NamedTuple):
    """Of the image. In the padding, it is a vector of zero points and its pixels are 0 apart."""

    first: Value
    pitch: Value


@dataclass(frozen=True)
class DepthwiseTile(Routine):
    """Sums a stretch of windows for a range of channels.

    Windows that are `dilation / gcd(stride, dilation)` apart share columns, each starting `advance`
    columns after the last.
    """

    dot: Dot
    a: Reader
    b: Reader
    height: int  # of the window, or 0 if it is tall
    width: int
    advance: int
    has_zeros: bool

    @property
    def open_windows(self) -> int:
        return ceil_div(self.width, self.advance)

    def vectors(self) -> list[int]:
        """How many the tile may take at once, so that its sums stay in registers."""
        each = self.open_windows * (self.dot.registers + self.has_zeros) + 2
        return [x for x in (4, 2) if x * each <= self.target.registers - 2] + [1]

    def emit(
        self,
        f: Function,
        image: Annotated[Ref, Image],
        x: Stretch,
        channels: Value,
        filters: _Filters,
        sums: Address,
        sums_stride: Value,
    ) -> None:
        dot, sizes, stored = self.dot, image.sizes, self.a.stored
        widths = [vectors * dot.lanes for vectors in self.vectors()]
        padding = f.stack(widths[0] * stored.itemsize)
        f.store(padding, x.padding(stored).splat(widths[0]))
        apart, stride = sizes.sharing, sizes.stride[1]
        done = f.variable(0)
        with f.repeat() as leave_if:
            # The last channels are taken with some of the earlier ones, which spares masks.
            left = channels - done
            narrower = [((left <= w // 2) & (w > dot.lanes)) | (channels < w) for w in widths]
            for case in f.switch(
                sum((n.to(I64) for n in narrower), f.constant(0)), range(len(widths) + 1)
            ):
                width, is_whole = widths[min(case, len(widths) - 1)], case < len(widths)
                span = Span(
                    done.min(channels - width).max(0), width, None if is_whole else channels
                )
                with f.loop(0, x.size.min(apart)) as first:
                    count = f.variable(x.size)
                    with f.when(apart > 1):
                        count.set((x.size - first).ceil_div(apart))
                    some = x._replace(size=count.get(), left=x.left + first * stride)
                    to = sums + first * sums_stride + span.start * dot.sums.itemsize
                    self._walk(f, image, some, span, padding, filters, to, sums_stride * apart)
                done.set(span.start + width)
            leave_if(done >= channels)

    def _walk(
        self,
        f: Function,
        image: Ref,
        x: Stretch,
        channels: Span,
        padding: Value,
        filters: _Filters,
        sums: Value,
        sums_stride: Value,
    ) -> None:
        """`accs[i]` is for the window that started i steps ago."""
        dot, sizes, vectors = self.dot, image.sizes, range(channels.width // self.dot.lanes)
        origin = x.origin + channels.start * self.a.stored.itemsize
        height, pitch, limits = sizes.window[0], image.strides[2], (sizes.image[2], image.end)
        dilation, step = sizes.dilation[1], sizes.stride[1] * sizes.sharing
        groups = ceil_div(self.height, dot.group) or height.ceil_div(dot.group)
        weights = filters.weights + channels.start * (dot.group * self.b.result.itemsize)

        def row(number: Value) -> _Row:
            y = x.top + number * sizes.dilation[0]
            exists = (y >= 0) & (y < sizes.image[1]) & (number < height)
            return _Row(
                exists.select(origin + y * image.strides[1], padding), exists.select(pitch, 0)
            )

        def new(start: Value) -> list[list[Variable]]:
            return [[f.variable(start) for _ in vectors] for _ in range(self.open_windows)]

        def multiply(rows: list[_Row], group: Value, column: Value, tap: int) -> None:
            pixels = self._interleaved(f, limits, rows, column, channels, x.padding(self.a.stored))
            for age, own_tap in enumerate(range(tap, self.width, self.advance)):
                first = weights + (group + groups * own_tap) * filters.stride
                for v, a in enumerate(pixels):
                    b = f.load(
                        first + v * dot.elements * self.b.result.itemsize,
                        self.b.result,
                        dot.elements,
                    )
                    accs[age][v].set(dot.multiply(f, accs[age][v], a, b))
                    if self.has_zeros:
                        totals[age][v].set(dot.add_up(f, totals[age][v], a))

        accs, totals, left = new(dot.zero(f)), new(dot.no_line_sums(f)), f.variable(x.left)
        unrolled = [row(f.constant(i)) for i in range(self.height)]
        with f.loop(1 - self.open_windows, x.size) as finished:
            for tap in range(self.advance):
                column = left + dilation * tap
                for i in range(0, self.height, dot.group):
                    multiply(unrolled[i : i + dot.group], f.constant(i // dot.group), column, tap)
                if not self.height:
                    with f.loop(0, groups) as g:
                        multiply([row(g * dot.group + i) for i in range(dot.group)], g, column, tap)
            with f.when(finished >= 0):
                taps = f.value(self.height or groups * dot.group) * self.width
                for v in vectors:
                    result = dot.finish(accs[-1][v].get())
                    if self.has_zeros:  # a window has a sum for each channel, so no epilogue could
                        place = (channels.start + v * dot.lanes) * dot.sums.itemsize
                        zeros = f.load(filters.zeros + place, dot.sums, dot.lanes)
                        of_zeros = ((x.zero + self.a.offset) * taps).to(dot.sums)
                        result -= zeros * (totals[-1][v].to(dot.sums) - of_zeros)
                    f.store(sums + finished * sums_stride + v * result.nbytes, result)
            for held in (accs, totals):
                for older, younger in zip(held[::-1], [*held[-2::-1], None], strict=True):
                    for v in vectors:
                        older[v].set(younger[v] if younger else 0)
            left.set(left + step)

    def _interleaved(
        self,
        f: Function,
        limits: tuple[Value, Value],
        rows: list[_Row],
        column: Value,
        channels: Span,
        padding: Value,
    ) -> list[Value]:
        """A group of rows at one column, as the dot's factors. Rows that it lacks are zero.

        `limits` are the image's width, and the address of its end.
        """
        width, end = limits
        # Values that are widened take fewer shuffles to interleave while they are narrow.
        is_widened = self.a.stored.itemsize < self.a.result.itemsize and not self.a.offset
        first = Reader.plain(self.a.stored) if is_widened else self.a
        dot, padded = self.dot, first.convert(f, padding.splat(channels.width))
        pixels = [f.variable(padded) for _ in rows]
        with f.when(column.to(U64) < width.to(U64)):
            for pixel, row in zip(pixels, rows, strict=True):
                address, count = row.first + column * row.pitch, channels.count
                if count is not None:  # the next pixel may fill the spare lanes, which is quicker
                    reach = (address + channels.width * self.a.stored.itemsize).to(I64)
                    count = (reach <= end).select(channels.width, count)
                pixel.set(first.load(f, address, channels.width, count))
        group = [x.get() for x in pixels] + [padded.like(0)] * (dot.group - len(rows))
        register_bytes = max(f.target.vector_bytes // (1 + is_widened), 16)
        vectors = shuffles.split(shuffles.interleave(group, register_bytes), dot.elements)
        return [self.a.convert(f, x) for x in vectors] if is_widened else vectors


@dataclass(frozen=True)
class DepthwiseDriver(Driver):
    pack_b: PackPanels
    tile: DepthwiseTile
    b_zero: Reader | None

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        image = Ref(f, task.job.for_source, Image)
        stored = self.tile.a.stored
        band = task.current.band
        filters, patch = self._filters(f, task, item, image.sizes), task.patch(item)
        element = task.rows_of_a(item, task.whole_depth(), 0, task.rows).origin.to(I64)
        window, width = element // (task.k * stored.itemsize), image.sizes.shape[2]
        band = (band >= width).select(band - band % width, band)  # a new stretch repeats columns
        with f.loop(0, task.rows, band) as first:
            rows = (task.rows - first).min(band)
            task.report(rows * task.columns, task.k)
            for x in stretches(f, image, stored, window + first, rows):
                f.run(
                    self.tile,
                    image=image,
                    x=x._replace(origin=x.origin + task.block.column * stored.itemsize),
                    channels=task.columns,
                    filters=filters,
                    sums=patch.sums + x.first * patch.sums_stride,
                    sums_stride=patch.sums_stride,
                )
            task.finish(item, patch._replace(row=first, rows=rows))

    def _filters(self, f: Function, task: Task, item: Value, sizes: Ref) -> _Filters:
        dot, height, width = self.dot, sizes.window[0], self.tile.width
        groups, slab, columns = height.ceil_div(dot.group), task.whole_depth(), task.columns
        stride = columns.round_up(dot.lanes) * (dot.group * self.tile.b.result.itemsize)
        b = task.columns_of_b(item, slab)
        with task.unless_just_packed(b, task.block.column), f.loop(0, width) as x:
            origin, to = b.origin + x * b.depth_stride, task.packed_b + x * groups * stride
            column = b._replace(origin=origin, depth_stride=b.depth_stride * width, depth=height)
            task.pack(self.pack_b, column, to, stride, task.column_sums, slab._replace(resume=x))
        if self.b_zero:
            view = task.job.views[Slot.B_ZERO]
            first = task.block.matrix[Slot.B_ZERO] + item * view.item
            with f.loop(0, columns) as i:
                zero = self.b_zero.load(f, first + (task.block.column + i) * view.across, 1)
                f.store(task.for_method + i * dot.sums.itemsize, zero)
        return _Filters(task.packed_b, stride, task.for_method)


class Depthwise(CpuKernel):
    method = "depthwise"
    sources = ("depthwise",)
    widens = False

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        return not dot.tiled_only and BITS not in dot.takes

    def layout_refusal(self, problem: Problem) -> str | None:
        too_long = self._groups(problem) * problem.source.window.size[1] > self.dot.max_steps
        return "takes no window of this many taps" if too_long else None

    def _groups(self, problem: Problem) -> int:
        return ceil_div(problem.source.window.size[0], self.dot.group)

    def _tile(self, problem: Problem) -> DepthwiseTile:
        (height, width), window = problem.source.window.size, problem.source.window
        advance = min(window.stride[1] // math.gcd(window.stride[1], window.dilation[1]), width)
        shape = height * (height <= _UNROLLED_ROWS), width, advance
        return DepthwiseTile(
            self.target, self.dot, *self.readers(problem), *shape, bool(problem.b_zero)
        )

    def cycles(self, problem: Problem) -> float:
        """Interleaving a vector counts as one multiply."""
        dot, tile = self.dot, self._tile(problem)
        each = self._groups(problem) * (tile.width + tile.advance) * dot.cycles
        return problem.m * ceil_div(problem.n, dot.lanes) * each + cost.epilogue(dot, problem)

    def schedule(self, problem: Problem) -> Schedule:
        target, dot, tile = self.target, self.dot, self._tile(problem)
        columns = fit(problem.n, _MOST_VECTORS * dot.lanes, dot.lanes)
        band = fit(problem.m, host.caches().l1 // 2 // (columns * dot.sums.itemsize), 8)
        order = Order.ACROSS_LINES if problem.b.across == Step.UNIT else Order.GATHER_ACROSS
        summing = bool(tile.a.offset or problem.a_zero)
        rest, one_panel = replace(problem, b_zero=None), replace(dot, vectors=_MOST_VECTORS)
        driver = DepthwiseDriver(
            target=target,
            dot=dot,
            epilogue=Epilogue.of(target, rest, dot, a_offset=tile.a.offset, folded=False),
            accumulate=False,
            pack_b=PackPanels(target, one_panel, tile.b, order, summing),
            tile=tile,
            b_zero=problem.b_zero and Reader(problem.b_zero.format, dot.sums, dot.sums),
        )
        is_tall = problem.m >= _TALL_ROWS and problem.n > 0
        weights = self._groups(problem) * dot.group * tile.width * tile.b.result.itemsize
        scratch = lay_out_scratch(
            dot,
            band,
            columns,
            lines=0,
            line_bytes=0,
            has_sums=True,
            b=weights * columns,
            for_method=columns * dot.sums.itemsize,
        )
        return Schedule(
            driver=driver,
            scratch=scratch,
            mc=UNLIMITED,
            nc=columns,
            kc=UNLIMITED,
            mr=1,
            nr=4 * dot.lanes,
            band=band,
            # With many rows, a thread takes all the channels of its own.
            tasks_per_thread=ceil_div(problem.n, columns) if is_tall else 1,
            rows_first=is_tall,
            row_weight=64,  # threads that shared rows would share the result's cache lines
        )
