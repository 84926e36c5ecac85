"""What all methods share at run time: how a driver walks a task."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.abi import BlockRef, JobRef, Notes, Pass
from lowgemm.cpu.codegen import Address, Function, Operand, Ref, Routine, Value
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.epilogue.site import Patch
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.packing import Destination, Lines, Pack
from lowgemm.model.formats import I64
from lowgemm.model.geometry import Slot

_PRODUCTS_PER_POLL = 1 << 24  # 30 us at the least, and a poll reads the clock


@dataclass(frozen=True)
class Driver(Routine):
    """Runs one task."""

    dot: Dot
    epilogue: Epilogue | None  # without one, sums go straight to `out`
    accumulate: bool

    def emit(self, f: Function, job: JobRef, block: BlockRef, scratch: Address) -> None:
        task = Task(f, self, job, block, scratch)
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


class Part(NamedTuple):
    """A task's share of one array."""

    origin: Value
    item: Value
    down: Value
    across: Value


class Task:
    """A driver's arguments, read once."""

    def __init__(self, f: Function, driver: Driver, job: Ref, block: Ref, scratch: Value) -> None:
        self.f, self.driver, self.job, self.block = f, driver, job, block
        self.current = Ref(f, job.current, Pass)
        self.rows, self.columns, self.k = self.block.rows, self.block.columns, self.job.k
        self.kc = self.current.kc
        row, column = self.block.row, self.block.column
        self.a = self._matrix(Slot.A, row, 0)
        self.b = self._matrix(Slot.B, 0, column)
        self.out = self._matrix(Slot.OUT, row, column)
        layout = self.current.scratch
        self.packed_a, self.packed_b = scratch + layout.a, scratch + layout.b
        self.row_terms, self.column_sums = scratch + layout.row_terms, scratch + layout.column_sums
        self.line_stride, self.for_method = layout.line_stride, scratch + layout.for_method
        self.own_sums, self.for_source = scratch + layout.sums, scratch + layout.for_source
        self.sums_stride = layout.sums_stride if driver.epilogue else self.out.down
        self._poll = self.job.poll
        self._notes = Ref(f, scratch, Notes)

    def _matrix(self, slot: Slot, row: Operand, column: Operand) -> Part:
        view = self.job.views[slot]
        down, across = view.down, view.across
        origin = self.block.matrix[slot] + down * row + across * column
        return Part(origin, view.item, down, across)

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
        with self.f.loop(0, self.k.max(1), self.kc) as start:
            rest = self.k - start
            depth = rest.min(self.kc)
            yield Slab(start, depth, (start > 0).to(I64), rest <= self.kc)

    def whole_depth(self) -> Slab:
        zero = self.f.constant(0)
        return Slab(zero, self.k, zero, zero.eq(0))

    def rows_of_a(self, item: Value, slab: Slab, first: Operand, rows: Value) -> Lines:
        a = self.a
        origin = a.origin + item * a.item + a.down * first + slab.start * a.across
        return Lines(origin, a.down, a.across, rows, slab.depth)

    def columns_of_b(self, item: Value, slab: Slab) -> Lines:
        b = self.b
        origin = b.origin + item * b.item + slab.start * b.down
        return Lines(origin, b.across, b.down, self.columns, slab.depth)

    def pack(
        self, packer: Pack, source: Lines, to: Value, stride: Value, terms: Value, slab: Slab
    ) -> None:
        where = Destination(to, stride, terms, slab.resume, self.job.for_source, self.for_source)
        self.f.run(packer, lines=source, to=where)

    @contextmanager
    def unless_just_packed(self, source: Lines, start: Value) -> Iterator[None]:
        """Skip the body if this thread's last packing, in this call, was of the same lines."""
        changed = _note(self._notes.packed, source.origin, start)
        with self.f.when(changed | (self.k > self.kc)):
            yield

    def has_other_rows(self, item: Value) -> Value:
        """Whether this thread's last task, in this call, had other rows of A than this one."""
        return _note(self._notes.kept, self.a.origin + item * self.a.item, self.block.row)

    def has_other_lines(self, first: Lines, second: Lines) -> Value:
        """Whether this thread was last asked, in this call, about any other two operands."""
        changed = _note(self._notes.packed, first.origin, first.lines)
        return changed | _note(self._notes.kept, second.origin, second.lines)

    def is_threads_first(self) -> Value:
        """Whether this thread is asked for the first time in this call. It keeps no rows then."""
        return _note(self._notes.kept, self.own_sums, self.f.constant(0))

    def patch(self, item: Value) -> Patch:
        """The whole block, and where the kernel is to write its sums."""
        sums = self.own_sums if self.driver.epilogue else self.out.origin + item * self.out.item
        zero, line_sums = self.f.constant(0), (self.row_terms, self.column_sums)
        return Patch(zero, self.rows, zero, self.columns, sums, self.sums_stride, *line_sums)

    def adds_to_sums(self, slab: Slab) -> Value:
        direct = self.driver.epilogue is None
        return self.f.constant(1) if direct and self.driver.accumulate else slab.resume

    def finish(self, item: Value, patch: Patch) -> None:
        if self.driver.epilogue:
            self.f.run(self.driver.epilogue, job=self.job, block=self.block, item=item, patch=patch)


def _note(lines: Ref, source: Value, start: Value) -> Value:
    """Record them, and return whether that is a change."""
    changed: Value = lines.first.ne(source) | lines.start.ne(start)
    lines.first, lines.start = source, start
    return changed
