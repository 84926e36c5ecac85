"""What the three methods share: how a driver walks a task, and how a method is scheduled."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen.function import CACHE_LINE, Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, Operand, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels.abi import Block, Job, Launch, Notes, Scratch, Slot
from lowgemm.cpu.kernels.epilogue import Epilogue, Patch
from lowgemm.cpu.kernels.packing import Pack, Source
from lowgemm.model.problem import SIZE_CLASSES

MAX_DEPTH = 1 << 14  # of a slab, which bounds scratch and the time between polls
_PRODUCTS_PER_POLL = 1 << 24  # 30 us at the least, and a poll reads the clock


@dataclass(frozen=True)
class Driver(Routine):
    """Runs one task. Its arguments are the job, the block and the thread's scratch."""

    dot: Dot
    epilogue: Epilogue | None  # without one, sums go straight to `out`
    accumulate: bool

    parameters = (POINTER, POINTER, POINTER)

    def emit(self, f: Function, *args: Value) -> None:
        task = Task(f, self, *args)
        self.dot.begin(f)
        with f.loop(0, task.block.items, self.items_together()) as item:
            self.multiply(f, task, item)
        self.dot.end(f)

    def items_together(self) -> int:
        """How many matrices of the batch `multiply` takes on, from the one that it is given."""
        return 1

    @abc.abstractmethod
    def multiply(self, f: Function, task: Task, item: Value) -> None:
        """Compute the block for one matrix of the batch."""


class Slab(NamedTuple):
    """A range of K."""

    start: Value
    depth: Value
    resume: Value  # 1 if earlier slabs have been summed
    last: Value


class Matrix(NamedTuple):
    """A task's share of one array."""

    origin: Value
    item: Value
    down: Value
    across: Value


class Task:
    """A driver's arguments, read once."""

    def __init__(
        self, f: Function, driver: Driver, job: Value, block: Value, scratch: Value
    ) -> None:
        self.f, self.driver = f, driver
        self.job, self.block = Ref(f, job, Job), Ref(f, block, Block)
        self.launch = Ref(f, self.job.launch, Launch)
        self.rows, self.columns, self.k = self.block.rows, self.block.columns, self.job.k
        self.block_depth = self.launch.block_depth
        row, column = self.block.row, self.block.column
        self.a = self._matrix(Slot.A, row, 0)
        self.b = self._matrix(Slot.B, 0, column)
        self.out = self._matrix(Slot.OUT, row, column)
        layout = self.launch.scratch
        self.packed_a, self.packed_b = scratch + layout.a, scratch + layout.b
        self.row_sums, self.column_sums = scratch + layout.row_sums, scratch + layout.column_sums
        self.line_stride, self.terms = layout.line_stride, scratch + layout.terms
        self.own_sums, self.own_sums_stride = scratch + layout.sums, layout.sums_stride
        self.sums_stride = layout.sums_stride if driver.epilogue else self.out.down
        self._poll = self.job.poll
        self._notes = Ref(f, scratch, Notes)

    def _matrix(self, slot: Slot, row: Operand, column: Operand) -> Matrix:
        view = self.job.views[slot]
        down, across = view.down, view.across
        origin = self.block.matrix[slot] + down * row + across * column
        return Matrix(origin, view.item, down, across)

    def report(self, results: Value, depth: Value) -> None:
        """In a long job, count the work about to be done, and poll now and then."""
        f, notes = self.f, self._notes
        with f.when(self._poll.ne(0)):
            notes.unreported += results * depth.max(1)
            with f.when(notes.unreported >= _PRODUCTS_PER_POLL):
                self.poll()

    def poll(self) -> None:
        """In a long job, let Python handle signals, and return if that cancels the job."""
        f, dot, notes = self.f, self.driver.dot, self._notes
        with f.when(self._poll.ne(0)):
            cancelled = f.call_address(self._poll, I64, self.job.address, notes.unreported)
            notes.unreported = 0
            with f.when(cancelled.ne(0)):
                dot.end(f)
                f.ret()
            dot.begin(f)  # a signal handler may have used the same registers

    def slabs(self) -> Iterator[Slab]:
        """K in cache-sized ranges; an empty K gives one empty slab."""
        with self.f.loop(0, self.k.max(1), self.block_depth) as start:
            rest = self.k - start
            depth = rest.min(self.block_depth)
            yield Slab(start, depth, (start > 0).to(I64), rest <= self.block_depth)

    def rows_of_a(self, item: Value, slab: Slab, first: Operand, rows: Value) -> Source:
        a = self.a
        origin = a.origin + item * a.item + a.down * first + slab.start * a.across
        return Source(origin, a.down, a.across, rows, slab.depth)

    def columns_of_b(self, item: Value, slab: Slab) -> Source:
        b = self.b
        origin = b.origin + item * b.item + slab.start * b.down
        return Source(origin, b.across, b.down, self.columns, slab.depth)

    def pack(
        self, packer: Pack, source: Source, to: Value, stride: Value, sums: Value, slab: Slab
    ) -> None:
        self.f.run(packer, *source, to, stride, sums, slab.resume)

    @contextmanager
    def unless_just_packed(self, source: Source, start: Value) -> Iterator[None]:
        """Skip the body if this thread's last packing, in this call, was of the same lines."""
        changed = _note(self._notes.packed, source.origin, start)
        with self.f.when(changed | (self.k > self.block_depth)):
            yield

    def has_other_rows(self, item: Value) -> Value:
        """Whether this thread's last task, in this call, had other rows of A than this one."""
        return _note(self._notes.kept, self.a.origin + item * self.a.item, self.block.row)

    def patch(self, item: Value) -> Patch:
        """The whole block, and where the kernel is to write its sums."""
        sums = self.own_sums if self.driver.epilogue else self.out.origin + item * self.out.item
        zero, line_sums = self.f.constant(0), (self.row_sums, self.column_sums)
        return Patch(zero, self.rows, zero, self.columns, sums, self.sums_stride, *line_sums)

    def adds_to_sums(self, slab: Slab) -> Value:
        direct = self.driver.epilogue is None
        return self.f.constant(1) if direct and self.driver.accumulate else slab.resume

    def finish(self, item: Value, patch: Patch) -> None:
        if self.driver.epilogue:
            self.f.run(self.driver.epilogue, self.job.address, self.block.address, item, *patch)


def _note(lines: Ref, source: Value, start: Value) -> Value:
    """Record them, and return whether that is a change."""
    changed: Value = lines.source.ne(source) | lines.start.ne(start)
    lines.source, lines.start = source, start
    return changed


@dataclass(frozen=True)
class Schedule:
    """A driver and the block sizes to run it with. See `Launch` for what they mean."""

    driver: Driver
    scratch: Scratch
    block_rows: int
    block_columns: int
    row_unit: int
    column_unit: int
    block_depth: int
    band: int
    tasks_per_thread: int
    row_weight: int = 1
    rows_first: bool = False
    second_driver: Driver | None = None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def fit(size: int, room: int, unit: int) -> int:
    """A block size in whole units: enough for `size`, or else the most that fits `room`."""
    return max(unit, min(round_up(size, unit), room // unit * unit))


def is_far(lines: int, depth: int, itemsize: int) -> bool:
    """Whether an operand comes from far enough for prefetching to pay."""
    unbounded = max(lines, depth) >= SIZE_CLASSES[-1]
    return unbounded or lines * depth * itemsize > 4 * host.caches().l2


def padded_stride(nbytes: int) -> int:
    """An odd number of cache lines, so that consecutive rows fall into different cache sets."""
    return round_up(nbytes, CACHE_LINE) | CACHE_LINE


def lay_out_scratch(
    dot: Dot,
    rows: int,
    columns: int,
    *,
    lines: int,
    line_bytes: int,
    panels: int = 0,
    terms: int = 0,
    sums: bool,
) -> Scratch:
    """For a block of sums, some packed lines and some bytes of panels."""
    line_stride = padded_stride(line_bytes)
    stride = padded_stride(round_up(columns, dot.lanes) * dot.sums.itemsize)
    return place_in_scratch(
        line_stride,
        stride,
        a=round_up(lines, dot.lanes) * line_stride + CACHE_LINE,
        b=panels + dot.overrun * bool(panels),
        sums=rows * stride * sums,
        terms=terms,
        row_sums=(max(rows, lines) + dot.lanes) * dot.line_sums.itemsize,
        column_sums=(columns + dot.lanes) * dot.line_sums.itemsize,
    )


def place_in_scratch(line_stride: int, sums_stride: int, **sizes: int) -> Scratch:
    offsets, end = {}, round_up(ctypes.sizeof(Notes), CACHE_LINE)
    for name, size in sizes.items():
        offsets[name] = end
        end += round_up(size, CACHE_LINE)
    return Scratch(line_stride=line_stride, sums_stride=sums_stride, nbytes=end, **offsets)
