"""Copying an operand into the layout that a kernel reads, and summing its lines on the way.

A *line* runs along K: it is a row of A or a column of B.
"""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.codegen import Address, Function, Routine, Span, Value, shuffles
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import integer
from lowgemm.model.geometry import Layout, Step


class Order(enum.Enum):
    """Which neighbours are adjacent in memory."""

    ALONG_LINES = enum.auto()
    ACROSS_LINES = enum.auto()
    GATHER_ALONG = enum.auto()  # none are adjacent, and these are the nearest
    GATHER_ACROSS = enum.auto()

    @property
    def gathers(self) -> bool:
        return self in (Order.GATHER_ALONG, Order.GATHER_ACROSS)

    @property
    def is_across(self) -> bool:
        return self in (Order.ACROSS_LINES, Order.GATHER_ACROSS)

    @staticmethod
    def of_rows(layout: Layout) -> Order:
        if layout.across == Step.UNIT:
            return Order.ALONG_LINES
        by_step = {Step.UNIT: Order.ACROSS_LINES, Step.SHORTER: Order.GATHER_ACROSS}
        return by_step.get(layout.down, Order.GATHER_ALONG)


class Lines(NamedTuple):
    """Some lines of an operand, where they lie."""

    origin: Address
    line_stride: Value
    depth_stride: Value
    lines: Value
    depth: Value


class Destination(NamedTuple):
    address: Address
    stride: Value
    terms: Address  # what the epilogue needs of each line: by default, its sum
    resume: Value  # whether to add to the sums that are there
    for_source: Address  # the job's, and scratch, for a packer that does more than copy
    scratch: Address


@dataclass(frozen=True)
class Pack(Routine):
    """Depth is padded with zeros. Lines past the last, up to a whole vector, may hold anything."""

    dot: Dot
    reader: Reader
    order: Order
    summing: bool

    def emit(self, f: Function, lines: Lines, to: Destination) -> None:
        if self.summing:
            with f.when(to.resume.eq(0)), f.loop(0, lines.lines, self.dot.lanes) as line:
                f.store(to.terms + line * self.dot.line_sums.itemsize, self.dot.no_line_sums(f))
        self.copy(f, lines, to)

    @abc.abstractmethod
    def copy(self, f: Function, source: Lines, destination: Destination, /) -> None: ...

    def scratch_bytes[Size: (int, Value)](self, depth: Size) -> Size:
        """That it needs for itself."""
        return depth * 0

    def gap(self, source: Lines) -> Value | None:
        return source.line_stride if self.order.gathers else None

    def along_line(self, f: Function, source: Lines, line: Value, depth: Span) -> Value:
        address = source.origin + line * source.line_stride + depth.start * source.depth_stride
        stride = source.depth_stride if self.order.gathers else None
        return self.reader.load(f, address, depth.width, depth.count, stride)


@dataclass(frozen=True)
class PackPanels(Pack):
    """Into panels of `dot.columns` lines, `stride` bytes apart, each laid out [group][line][k].

    The last panel is only as many vectors wide as it needs to be.
    """

    short_groups: int = 0  # lines of exactly this many groups, end to end, take a quicker way

    def copy(self, f: Function, source: Lines, destination: Destination) -> None:
        to, stride, sums, *_ = destination
        dot, size = self.dot, self.reader.result.itemsize
        padded_lines = source.lines.round_up(dot.lanes)

        def put(line: Value, k: Value, group: int, vector: Value) -> None:
            within = line % dot.columns
            width = (padded_lines - (line - within)).min(dot.columns)
            offset = (k + group * dot.group) * width + within * dot.group
            f.store(to + line // dot.columns * stride + offset * size, vector)

        def add_to_sums(line: Value, vectors: list[Value]) -> None:
            if self.summing:
                address = sums + line * dot.line_sums.itemsize
                total = f.load(address, dot.line_sums, dot.lanes)
                for vector in vectors:
                    total = dot.add_up(f, total, vector.to(dot.factor(vector.format)))
                f.store(address, total)

        if self.order.is_across:
            # A few source rows at a time, from end to end, so that they stream from memory.
            for depth in f.spans(
                source.depth, [(1 if self.order.gathers else 4) * dot.group], tail=dot.group
            ):
                for lines in f.spans(source.lines, [dot.span], tail=dot.lanes):
                    groups = self.reader.interleaved(
                        f, dot, source.origin, source.depth_stride, depth, lines, self.gap(source)
                    )
                    for v, column in enumerate(zip(*groups, strict=True)):
                        for group, vector in enumerate(column):
                            put(lines.start + v * dot.lanes, depth.start, group, vector)
                        add_to_sums(lines.start + v * dot.lanes, list(column))
            return

        done = f.constant(0)
        if depth_if_short := self.short_groups * dot.group:
            is_short = source.depth.eq(depth_if_short)
            is_short &= source.line_stride.eq(depth_if_short * self.reader.stored.itemsize)
            done = is_short.select(source.lines - source.lines % dot.lanes, 0)
            with f.loop(0, done, dot.lanes) as first:
                vectors = self._short_lines(f, source.origin + first * source.line_stride)
                for group, vector in enumerate(vectors):
                    put(first, f.constant(0), group, vector)
                add_to_sums(first, vectors)

        with f.loop(done, source.lines, dot.lanes) as first:
            for depth in f.spans(source.depth, [dot.elements], min(dot.lanes, 4) * dot.group):
                numbers = ((first + i).min(source.lines - 1) for i in range(dot.lanes))
                pieces = [self.along_line(f, source, i, depth) for i in numbers]
                vectors = shuffles.transpose(pieces, depth.width // dot.group)
                for group, vector in enumerate(vectors):
                    if depth.count is None:
                        put(first, depth.start, group, vector)
                    else:
                        with f.when(depth.count > group * dot.group):
                            put(first, depth.start, group, vector)
                add_to_sums(first, vectors)

    def _short_lines(self, f: Function, address: Value) -> list[Value]:
        """Each group of a vector's worth of lines, by dealing out odd and even groups in rounds."""
        dot, result = self.dot, self.reader.result
        step = dot.elements * self.reader.stored.itemsize
        word = integer(dot.group * result.itemsize)
        addresses = (address + i * step for i in range(self.short_groups))
        vectors = [self.reader.load(f, x, dot.elements).view(word) for x in addresses]
        for _ in range(self.short_groups.bit_length() - 1):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [x.shuffle(range(i, 2 * dot.lanes, 2), y) for i in (0, 1) for x, y in pairs]
        return [x.view(result) for x in vectors]


@dataclass(frozen=True)
class PackLines(Pack):
    """Into contiguous lines, `stride` bytes apart, each padded to whole vectors."""

    def copy(self, f: Function, source: Lines, destination: Destination) -> None:
        to, stride, sums, *_ = destination
        dot, format = self.dot, self.reader.result
        self.copy_lines(f, source, destination)
        if not self.summing:
            return
        together = min(4, dot.lanes)  # four chains hide the dot's latency
        with f.loop(0, source.lines, together) as first:
            lines = [to + (first + i).min(source.lines - 1) * stride for i in range(together)]
            accs = [f.variable(dot.no_line_sums(f)) for _ in lines]
            with f.loop(0, source.depth, dot.elements) as k:
                for acc, line in zip(accs, lines, strict=True):
                    vector = f.load(line + k * format.itemsize, format, dot.elements)
                    acc.set(dot.add_up(f, acc, vector))
            address = sums + first * dot.line_sums.itemsize
            totals = f.load(address, dot.line_sums, together) + shuffles.totals(accs)
            f.store(address, totals, count=source.lines - first)

    def copy_lines(self, f: Function, source: Lines, to: Destination) -> None:
        if self.order.is_across:
            return self._transpose(f, source, to.address, to.stride)
        lanes, size = self.dot.elements, self.reader.result.itemsize
        with f.loop(0, source.lines) as line:
            for depth in f.spans(source.depth, [lanes], tail=lanes):
                vector = self.along_line(f, source, line, depth)
                f.store(to.address + line * to.stride + depth.start * size, vector)

    def _transpose(self, f: Function, source: Lines, to: Value, stride: Value) -> None:
        """Lay a square of groups into the destination, and then transpose it where it lies."""
        dot, format = self.dot, self.reader.result
        with f.loop(0, source.depth, dot.elements) as k:
            for lines in f.spans(source.lines, [dot.lanes], tail=dot.lanes):
                corner = to + lines.start * stride + k * format.itemsize
                with f.loop(0, dot.lanes) as group:
                    f.store(corner + group * stride, f.constant(0, format, dot.elements))
                origin = source.origin + k * source.depth_stride
                for depth in f.spans((source.depth - k).min(dot.elements), [dot.group], dot.group):
                    [[vector]] = self.reader.interleaved(
                        f, dot, origin, source.depth_stride, depth, lines, self.gap(source)
                    )
                    f.store(corner + depth.start // dot.group * stride, vector)
                addresses = [corner + stride * i for i in range(dot.lanes)]
                square = [f.load(address, format, dot.elements) for address in addresses]
                for address, vector in zip(addresses, shuffles.transpose(square), strict=True):
                    f.store(address, vector)
