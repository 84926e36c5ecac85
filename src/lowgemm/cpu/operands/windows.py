"""Reading the windows of an image, a band of them at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowgemm.cpu.abi import Image
from lowgemm.cpu.codegen import Address, Function, Ref, Value
from lowgemm.cpu.operands.packing import Destination, Lines, PackLines
from lowgemm.model.formats import I64, Format, integer

_SHORTEST_BYTES = 16  # of a vector that copies a run


class Stretch(NamedTuple):
    """Neighbouring windows in one row of the result."""

    first: Value  # its place among the windows that were asked for
    size: Value
    origin: Address  # of its image, at the first channel of its group
    top: Value  # of its first window, in the image; negative in the padding
    left: Value
    zero: Value  # its image's zero point

    def padding(self, format: Format) -> Value:
        return self.zero.to(integer(format.itemsize)).view(format)


def run_pixels(sizes: Ref) -> Value:
    """How many pixels of a window's row follow each other, if those of the image do."""
    pixels: Value = sizes.dilation[1].eq(1).select(sizes.window[1], 1)
    return pixels


def stretches(
    f: Function, image: Ref, format: Format, window: Value, count: Value
) -> Iterator[Stretch]:
    """From the window of that number on, counting through all images and then all groups."""
    sizes, done = image.sizes, f.variable(0)
    images, height, width = (sizes.shape[axis] for axis in range(3))
    row, column = window // width, f.variable(window % width)
    number, y = f.variable(row // height), f.variable(row % height)
    group, number = number // images, f.variable(number % images)
    origin = image.data + group * sizes.channels * format.itemsize * (sizes.interleaved ^ 1)
    with f.repeat() as leave_if:
        size = (count - done).min(width - column)
        zero = f.load(image.zeros + number * image.zeros_stride, I64)
        yield Stretch(
            first=done.get(),
            size=size,
            origin=origin + number * image.strides[0],
            top=y * sizes.stride[0] - sizes.before[0],
            left=column * sizes.stride[1] - sizes.before[1],
            zero=zero,
        )
        done.set(done + size)
        leave_if(done >= count)
        column.set(column + size)
        with f.when(column.eq(width)):
            column.set(0)
            y.set((y + 1).eq(height).select(0, y + 1))
            number.set(number + y.eq(0).to(I64))


class _Run(NamedTuple):
    """Elements that are adjacent in the image and in K, for each window of a stretch."""

    row: Value  # the address of the image's row, which need not exist
    row_exists: Value
    left: Value  # the pixel at which the first window's run starts
    pixels: Value
    start: Value  # the elements of it that lie in the slab
    stop: Value
    to: Value  # where element 0 would go, for the first window


@dataclass(frozen=True)
class WindowLines(PackLines):
    """Its source is an address in the matrix of windows: see `DescribeWindows`.

    Runs are copied in whole vectors, and each overwrites what the last wrote past its end. So a
    line needs room for one more vector.
    """

    def copy_lines(self, f: Function, source: Lines, to: Destination) -> None:
        image, dot, stored = Ref(f, to.for_source, Image), self.dot, self.reader.stored
        sizes, size = image.sizes, self.reader.result.itemsize
        element, depth = source.origin.to(I64) // stored.itemsize, sizes.shape[3].max(1)
        window, first_k = element // depth, element % depth

        pixels = image.strides[2].eq(sizes.channels * stored.itemsize).select(run_pixels(sizes), 1)
        length = (pixels * sizes.channels).max(1)
        skipped, first_tap = first_k % length, first_k // length * pixels
        first_y, first_x = first_tap // sizes.window[1], first_tap % sizes.window[1]

        for stretch in stretches(f, image, stored, window, source.lines):
            y, x = f.variable(first_y), f.variable(first_x)
            with f.loop(-skipped, source.depth, length) as k:
                row = stretch.top + y * sizes.dilation[0]
                run = _Run(
                    row=stretch.origin + row * image.strides[1],
                    row_exists=(row >= 0) & (row < sizes.image[1]),
                    left=stretch.left + x * sizes.dilation[1],
                    pixels=pixels,
                    start=(-k).max(0),
                    stop=(source.depth - k).min(length),
                    to=to.address + stretch.first * to.stride + k * size,
                )
                self._copy_run(f, image, stretch, run, to.stride)
                x.set((x + pixels).eq(sizes.window[1]).select(0, x + pixels))
                y.set(y + x.eq(0).to(I64))

        if dot.needs_zeros or dot.own_tile or self.summing:
            zeros = f.constant(0, self.reader.result, dot.elements)
            with f.loop(0, source.lines) as line:
                f.store(to.address + line * to.stride + source.depth * size, zeros)

    def _copy_run(
        self, f: Function, image: Ref, stretch: Stretch, run: _Run, stride: Value
    ) -> None:
        sizes, reader, lanes = image.sizes, self.reader, self.dot.elements
        stored, size = reader.stored.itemsize, reader.result.itemsize
        step, pitch = f.value(sizes.stride[1]), image.strides[2]
        width, channels, end = (f.value(x) for x in (sizes.image[2], sizes.channels, image.end))

        def is_at_edge(window: Value) -> Any:
            """Whether its run meets the padding, or whole vectors would pass the image's end."""
            x: Value = run.left + window * step
            reach = (run.row + x * pitch + (run.stop + lanes) * stored).to(I64)
            return (x < 0) | (x + run.pixels > width) | (reach > end)

        first, last = f.variable(run.row_exists.select(0, stretch.size)), f.variable(stretch.size)
        with f.repeat() as leave_if:
            leave_if((first >= last) | ~is_at_edge(first))
            first.set(first + 1)
        with f.repeat() as leave_if:
            leave_if((first >= last) | ~is_at_edge(last - 1))
            last.set(last - 1)

        source = run.row + (run.left + first * step) * pitch + run.start * stored
        inner = Lines(source, step * pitch, f.constant(stored), last - first, run.stop - run.start)
        self._copy_whole_vectors(f, inner, run.to + first * stride + run.start * size, stride)

        padding = reader.convert(f, stretch.padding(reader.stored).splat(lanes))
        with f.loop(0, stretch.size - (last - first)) as i:
            window = (i < first).select(i, i + (last - first))
            x, to = run.left + window * step, run.to + window * stride
            low = run.row_exists.select((-x * channels).max(run.start).min(run.stop), run.stop)
            high = ((width - x) * channels).max(low).min(run.stop)
            with f.loop(run.start, low, lanes) as k:
                f.store(to + k * size, padding)
            for span in f.spans(high - low, [lanes], tail=lanes):
                k = low + span.start
                f.store(
                    to + k * size,
                    reader.load(f, run.row + x * pitch + k * stored, lanes, span.count),
                )
            with f.loop(high, run.stop, lanes) as k:
                f.store(to + k * size, padding)

    def _copy_whole_vectors(self, f: Function, source: Lines, to: Value, stride: Value) -> None:
        """A short run takes one vector, no wider than it needs: wide ones straddle cache lines."""
        reader, lanes, size = self.reader, self.dot.elements, self.reader.result.itemsize
        widths = [x for x in (lanes // 4, lanes // 2) if x * size >= _SHORTEST_BYTES] + [lanes]
        choice = sum(((source.depth > x).to(I64) for x in widths[:-1]), f.constant(0))
        for case in f.switch(choice, range(len(widths))):
            with f.loop(0, source.depth, widths[case]) as k:
                here = f.variable(source.origin + k * source.depth_stride)
                there = f.variable(to + k * size)
                for span in f.spans(source.lines, [4, 1]):
                    for _ in range(span.width):
                        f.store(there, reader.load(f, here, widths[case]))
                        here.set(here + source.line_stride)
                        there.set(there + stride)
