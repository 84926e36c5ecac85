"""The method for few rows, or small matrices, against a row-major B that is read once, in place.

A few rows of B are interleaved in registers and stay there while every row of A passes by. The
sums live in the nearest cache, and B streams through in the order that it is stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Span, Value
from lowgemm.cpu.epilogue import routine as epilogue
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.cost import COSTS
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.cpu.methods.schedule import MAX_KC, Schedule, ceil_div, fit, lay_out_scratch
from lowgemm.cpu.methods.tile import store_sums
from lowgemm.cpu.operands.packing import Order, PackLines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.geometry import Step
from lowgemm.model.problem import Problem

_MAX_ROWS = 32  # of one task, unless their sums fit the nearest cache anyway
_WAYS = 8  # of L1, at the least
_TOGETHER = 12  # tiny matrices in one call
_LOOKAHEAD = 1024  # bytes
_BEYOND_CACHES = 64 << 20  # bytes of a size class


class _Arguments(NamedTuple):
    rows: Value
    columns: Value
    depth: Value
    a: Address
    a_stride: Value
    b: Address
    b_stride: Value
    sums: Address
    sums_stride: Value
    add: Value  # whether to add to the sums
    column_sums: Address
    resume: Value  # whether to add to those
    items: Value  # how many matrices there are, and the bytes between them
    a_item: Value
    b_item: Value
    sums_item: Value


@dataclass(frozen=True)
class Sweep(Routine):
    dot: Dot
    a: Reader
    b: Reader
    a_offset: int
    a_padded: bool
    a_short: bool  # whether its rows are shorter than a group
    summing: bool  # whether the epilogue wants B's column sums
    shallow: bool  # then the end of K is much of the work, and aligning B's loads is not worth it
    prefetches: bool
    batched: bool  # whether there may be several matrices, which then share all the branching

    def emit(self, f: Function, s: _Arguments) -> None:
        dot = self.dot
        lead_in = None if self.shallow else self.b.lead_in(f, s.b, s.b_stride, s.columns, dot.span)
        for ks in self._depth_spans(f, s.depth):
            for lines in f.spans(s.columns, [dot.span], dot.lanes, lead_in):
                with f.loop(0, s.items) if self.batched else nullcontext(f.constant(0)) as i:
                    a, b, sums = s.a + i * s.a_item, s.b + i * s.b_item, s.sums + i * s.sums_item
                    self._pass(f, s._replace(a=a, b=b, sums=sums), ks, lines)

    def _pass(self, f: Function, s: _Arguments, ks: Span, lines: Span) -> None:
        """Every row of A, past one block of B."""
        dot = self.dot
        groups = self.b.interleaved(f, dot, s.b, s.b_stride, ks, lines)
        if self.prefetches and lines.count is None:
            self._prefetch(f, s, ks, lines)
        starts = self._starts(f, groups, s.column_sums, lines, (s.resume | ks.start).ne(0))
        # Integers go on from the stored sums. Floats are more accurate if summed apart.
        can_resume = starts[0].format == dot.sums and not dot.sums.is_float and not self.a_offset
        for adding in f.either((s.add | ks.start).ne(0)):
            with f.loop(0, s.rows) as row:
                address = s.sums + row * s.sums_stride + lines.start * dot.sums.itemsize
                accs = starts
                if adding and can_resume:
                    places = (address + v * x.nbytes for v, x in enumerate(starts))
                    accs = [f.load(x, dot.sums, dot.lanes, count=lines.count) for x in places]
                accs = self._row(f, s.a + row * s.a_stride, ks, groups, accs)
                store_sums(f, [(address, accs)], adding and not can_resume, lines.count)

    def _prefetch(self, f: Function, s: _Arguments, ks: Span, lines: Span) -> None:
        """Further along each row, and past their ends in the next block of rows."""
        size = self.b.stored.itemsize
        ahead, length = lines.start * size + _LOOKAHEAD, s.columns * size
        ahead += (ahead >= length).select(s.b_stride * ks.width - length, 0)
        for row, offset in product(range(ks.width), range(0, lines.width * size, CACHE_LINE)):
            f.prefetch(s.b + ahead + s.b_stride * (ks.start + row) + offset)

    def _depth_spans(self, f: Function, depth: Value) -> Iterator[Span]:
        """Only the last group of a span can be short."""
        group, held = self.dot.group, self.dot.held_groups
        width = held * group
        yield from f.spans(depth, [width], tail=0 if self.shallow else group)
        if self.shallow:
            rest = depth % width
            for groups in f.switch(rest.ceil_div(group), range(1, held + (group > 1))):
                yield Span(depth - rest, groups * group, rest)

    def _starts(
        self, f: Function, groups: list[list[Value]], column_sums: Value, lines: Span, resume: Value
    ) -> list[Value]:
        """What each row's accumulators start from: the correction for A's offset."""
        dot = self.dot
        totals = [dot.no_line_sums(f) for _ in groups[0]]
        if self.a_offset or self.summing:
            for group in groups:
                totals = [dot.add_up(f, total, b) for total, b in zip(totals, group, strict=True)]
        if self.summing:
            for adding in f.either(resume):
                address = column_sums + lines.start * dot.line_sums.itemsize
                store_sums(f, [(address, totals)], adding, lines.count)
        return [total * -self.a_offset if self.a_offset else dot.zero(f) for total in totals]

    def _row(
        self, f: Function, a: Value, ks: Span, groups: list[list[Value]], accs: list[Value]
    ) -> list[Value]:
        dot = self.dot
        for number, group in enumerate(groups):
            address = a + (ks.start + number * dot.group) * self.a.stored.itemsize
            if ks.count is None or group is not groups[-1] or self.a_padded:
                factor = self.a.broadcast(f, dot, address)
            else:
                read = self.a.broadcast if self.a_short else self.a.broadcast_end
                factor = read(f, dot, address, ks.count - number * dot.group)
            accs = [dot.multiply(f, acc, factor, b) for acc, b in zip(accs, group, strict=True)]
        return [dot.finish(acc) for acc in accs]


@dataclass(frozen=True)
class SweepDriver(Driver):
    sweep: Sweep
    pack_a: PackLines | None
    together: int

    def items_together(self) -> int:
        return self.together

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        sums, items = task.patch(item).sums, (task.block.items - item).min(self.together)
        for slab in task.slabs():
            task.report(items * task.rows * task.columns, slab.depth)
            a, b = task.rows_of_a(item, slab, 0, task.rows), task.columns_of_b(item, slab)
            rows = (a.origin, a.line_stride)
            if self.pack_a:
                rows = (task.packed_a, task.line_stride)
                with task.unless_just_packed(a, task.block.row):
                    task.pack(self.pack_a, a, *rows, task.row_terms, slab)
            arguments = _Arguments(
                task.rows,
                task.columns,
                slab.depth,
                *rows,
                b=b.origin,
                b_stride=b.depth_stride,
                sums=sums,
                sums_stride=task.sums_stride,
                add=task.adds_to_sums(slab),
                column_sums=task.column_sums,
                resume=slab.resume,
                items=items,
                a_item=task.a.item,
                b_item=task.b.item,
                sums_item=task.out.item,
            )
            f.run(self.sweep, s=arguments)
        task.finish(item, task.patch(item))


class Sweeping(CpuKernel):
    method = "sweep"

    def layout_refusal(self, problem: Problem) -> str | None:
        if problem.k == 0:
            return "needs K of at least 1"
        return None if problem.b.across == Step.UNIT else "needs a row-major B or a column-major A"

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        """With an epilogue, B gives way on signedness: summing A's few rows is the less work."""
        if self._is_direct(problem):
            return super().readers(problem)
        b, a = super().readers(problem.transposed())
        return a, b

    def _a_in_place(self, problem: Problem) -> bool:
        a, b = self.readers(problem)
        readable = Order.of_rows(problem.a) is Order.ALONG_LINES
        as_it_is = a.stored.itemsize == a.result.itemsize and not (problem.b_zero or b.offset)
        return readable and as_it_is and problem.n <= 2 * self.dot.span

    def _is_shallow(self, problem: Problem) -> bool:
        return problem.k <= 16 * self.dot.group

    def _is_direct(self, problem: Problem) -> bool:
        """Deep sums are revisited so often that aligned, private scratch pays for its copy."""
        return not epilogue.is_needed(problem, self.dot) and self._is_shallow(problem)

    def _rows(self, problem: Problem) -> int:
        """Of one task."""
        if self._is_direct(problem) and problem.n > 512:  # they may all fall into one cache set
            return fit(problem.m, _WAYS, 1)
        room = host.caches().l1 // 2 // (max(problem.n, self.dot.lanes) * self.dot.sums.itemsize)
        return fit(problem.m, max(_MAX_ROWS, room * self._is_direct(problem)), 1)

    def _together(self, problem: Problem) -> int:
        """Tiny matrices go several at a time, if nothing has to be done between them."""
        m, n, k = problem.m, problem.n, problem.k
        nbytes = (m + n) * k * problem.b.format.itemsize + m * n * self.dot.sums.itemsize
        plain = self._is_direct(problem) and self._a_in_place(problem)
        room = host.caches().l1 // 2 // max(nbytes, 1)
        return _TOGETHER if plain and problem.batch > 1 and room >= _TOGETHER else 1

    def _packing(self, problem: Problem) -> cost.Packing:
        return cost.pack_lines(self.target, self.dot, problem.a, problem.m, problem.k)

    def repeated_cycles(self, problem: Problem) -> float:
        return self._packing(problem).cycles * (problem.m <= self._rows(problem))

    def cycles(self, problem: Problem) -> float:
        dot, m, n, k = self.dot, problem.m, problem.n, problem.k
        vectors, groups = ceil_div(n, dot.lanes), ceil_div(k, dot.group)
        # Most sizes of a class end in some narrow spans.
        narrow = COSTS.sweep_narrow_spans * (n >= dot.span)
        spans = sum(divmod(vectors, dot.span // dot.lanes)) + narrow
        blocks, multiplies = ceil_div(groups, dot.held_groups), vectors * groups * dot.cycles
        interleaving = COSTS.sweep_interleave * vectors * groups
        interleaving += (
            vectors * groups * cost.converting(problem.b, self.readers(problem)[1].result)
        )
        interleaving += COSTS.sweep_block * spans * blocks
        interleaving += k * cost.short_loads(self.target, problem.b, n, dot.lanes)
        storing = COSTS.sweep_store * vectors * dot.registers**2 + COSTS.sweep_span * spans
        each_row = COSTS.sweep_multiply * multiplies + blocks * storing
        each_row = max(each_row, COSTS.sweep_least_multiply * multiplies)
        if self._is_direct(problem):  # masked and unaligned sums are slow to read back
            each_row += (blocks - 1) * COSTS.sweep_masked_sums * (n <= dot.lanes)
            far = m * n > 1 << 18  # and beyond L2 they are slow to write
            each_row += (COSTS.sweep_direct_store + COSTS.sweep_far_store * far) * vectors
        each_pass = COSTS.sweep / self._together(problem) + interleaving
        cycles = ceil_div(m, self._rows(problem)) * each_pass + m * each_row
        if not self._a_in_place(problem):
            cycles += self._packing(problem).cycles
        elif k < dot.group:  # a masked load for each row
            cycles += COSTS.sweep_short_row * m * spans
        return cycles + (0 if self._is_direct(problem) else cost.epilogue(dot, problem))

    def schedule(self, problem: Problem) -> Schedule:
        target = self.target
        dot = self.dot
        caches = host.caches()
        a, b = self.readers(problem)
        rows, together = self._rows(problem), self._together(problem)
        # One or two rows of sums can come from L2, which lets B pass in whole rows.
        room = caches.l1 * 2 if rows <= 2 else caches.l1 // 2
        columns = fit(problem.n, room // (rows * dot.sums.itemsize), dot.span)
        in_place, pack_a, finish = self._a_in_place(problem), None, None
        deepest = min(caches.l2 // 8 // rows, MAX_KC)
        depth = MAX_KC if in_place else fit(problem.k, deepest, dot.elements)
        if not in_place:
            summing = bool(problem.b_zero or b.offset)
            pack_a = PackLines(target, dot, a, self._packing(problem).order, summing)
        if not self._is_direct(problem):
            finish = Epilogue.of(
                target, problem, dot, a_offset=a.offset, b_offset=b.offset, folded=True
            )
        sweep = Sweep(
            target=target,
            dot=dot,
            a=a if in_place else Reader.plain(a.result),
            b=b,
            a_offset=a.offset,
            a_padded=not in_place or dot.group == 1,
            a_short=in_place and problem.k < dot.group,
            summing=bool(problem.a_zero),
            shallow=self._is_shallow(problem),
            prefetches=problem.n * problem.k * b.stored.itemsize >= _BEYOND_CACHES,
            batched=together > 1,
        )
        driver = SweepDriver(target, dot, finish, problem.accumulate, sweep, pack_a, together)
        line_bytes = 0 if in_place else depth * a.result.itemsize
        scratch = lay_out_scratch(
            dot, rows, columns, lines=rows, line_bytes=line_bytes, has_sums=bool(finish)
        )
        blocking: dict[str, Any] = {
            "mc": rows,
            "nc": columns,
            "kc": depth,
            "mr": rows,
            "nr": dot.span,
        }
        return Schedule(driver, scratch, **blocking, tasks_per_thread=1, rows_first=sweep.shallow)
