"""The method for one thin operand against a wide one whose lines are contiguous.

That is few columns against a row-major A, or few rows against `weight.T`. The wide operand is read
once, in place, as plain dot products along K; the thin one is packed to match.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu import host
from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Value, shuffles
from lowgemm.cpu.epilogue.routine import Epilogue
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.cost import COSTS
from lowgemm.cpu.methods.driver import Driver, Task
from lowgemm.cpu.methods.schedule import MAX_KC, Schedule, ceil_div, fit, is_far, lay_out_scratch
from lowgemm.cpu.methods.tile import store_sums
from lowgemm.cpu.operands.packing import Lines, PackLines
from lowgemm.cpu.operands.panels import round_up
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import I64
from lowgemm.model.geometry import Slot, Step
from lowgemm.model.problem import Problem

_WIDE = 4  # lines of the wide operand read together
_LOOKAHEAD = 2048  # bytes
_SLACK = 8  # one line in this many may be a dummy, to make the rest lie alike
_MAX_SUMS = 8192  # of one task
_SHORT = 256  # bytes of a line, up to which its overhead matters more than how it streams


class _Sums(NamedTuple):
    first: Address
    stride: Value
    of_wide_lines: Address
    wants_those: Value
    add: Value  # whether to add to both kinds


@dataclass(frozen=True)
class Dots(Routine):
    """Writes sums in whole groups of `_WIDE` lines, and for dummy ones, so they need padding."""

    dot: Dot
    wide: Reader
    thin: Reader
    most_thin: int  # lines in one pass
    wide_is_a: bool
    summing: bool  # whether the epilogue wants the sums of the wide lines
    adjacent: bool  # whether the lines that are read together are neighbours
    realigns: bool  # whether each group of lines has a lead-in of its own
    lookahead: int  # bytes to prefetch ahead, or 0

    def emit(self, f: Function, wide_lines: Lines, thin_lines: Lines, to: _Sums) -> None:
        wide, wide_stride, _, wide_count, depth = wide_lines
        thin, thin_stride, _, thin_count, _ = thin_lines
        sums, sums_stride, wide_sums, first, add = to
        size, line_size = self.dot.sums.itemsize, self.dot.line_sums.itemsize
        # A lead-in changes the order of summation, which must not depend on where floats lie. And
        # it zeroes only the wide lines past its end, which would not cancel the thin lines' bits.
        aligns, lanes = not self.dot.needs_zeros, self.dot.elements
        lead_in = self.wide.lead_in(f, wide, wide_stride, depth, lanes) if aligns else None
        # Lines taken far apart make a few long streams, which hardware prefetches best. The sums of
        # neighbours are quicker to store.
        groups = wide_count.ceil_div(_WIDE)
        if self.realigns:  # lines this far apart start at the same place in a cache line
            odd = wide_stride | CACHE_LINE
            period = f.constant(CACHE_LINE) // (odd & -odd)
            groups = (groups >= period * _SLACK).select(groups.round_up(period), groups)
        pace, apart = (_WIDE, f.constant(1)) if self.adjacent else (1, groups)
        line_step, down, across = sums_stride, sums_stride * apart, None
        if not self.wide_is_a:
            line_step, down = f.constant(size), sums_stride
            across = None if self.adjacent else apart * size
        for count in f.switch(thin_count, range(1, self.most_thin + 1)):
            others = [thin + thin_stride * i for i in range(count)]
            with f.loop(0, groups * pace, pace) as w:
                line, left = wide + w * wide_stride, wide_count - w
                distances = (apart * i for i in range(1, _WIDE))
                lines = [line, *(line + (x < left).select(x * wide_stride, 0) for x in distances)]
                if self.realigns and aligns:
                    lead_in = self.wide.lead_in(f, line, wide_stride * apart, depth, lanes)
                accs, totals = self._multiply(f, depth, lines, others, lead_in)
                corner = sums + w * line_step
                results = [(corner + down * i, [x]) for i, x in enumerate(self._reduce(f, accs))]
                for adding in f.either(add.ne(0)):
                    store_sums(f, results, adding, stride=across)
                    if self.summing:
                        own = (wide_sums + w * line_size, [shuffles.totals(totals)])
                        with f.when(first.ne(0)):
                            store_sums(f, [own], adding, stride=apart * line_size)

    def _multiply(
        self,
        f: Function,
        depth: Value,
        lines: list[Value],
        others: list[Value],
        lead_in: Value | None,
    ) -> tuple[list[list[Value]], list[Value]]:
        """Accumulators by wide line and thin line, and those of the wide lines' own sums."""
        dot = self.dot
        accs = [[f.variable(dot.zero(f)) for _ in others] for _ in lines]
        totals = [f.variable(dot.no_line_sums(f)) for _ in lines]
        for ks in f.spans(depth, [dot.elements], dot.elements, lead_in):
            thin_offset = ks.start * self.thin.stored.itemsize
            thin = [self.thin.load(f, other + thin_offset, ks.width) for other in others]
            for line, row, total in zip(lines, accs, totals, strict=True):
                address = line + ks.start * self.wide.stored.itemsize
                wide = self.wide.load(f, address, ks.width, ks.count)
                if self.lookahead:
                    f.prefetch(address + self.lookahead)
                for acc, other in zip(row, thin, strict=True):
                    acc.set(dot.multiply(f, acc, wide, other))
                if self.summing:
                    total.set(dot.add_up(f, total, wide))
        finished = [[dot.finish(acc.get()) for acc in row] for row in accs]
        return finished, [total.get() for total in totals]

    def _reduce(self, f: Function, accs: list[list[Value]]) -> list[Value]:
        """The tile's sums, as one short vector for each row of the result."""
        rows = accs if self.wide_is_a else [list(column) for column in zip(*accs, strict=True)]
        width, height = (1 << (n - 1).bit_length() for n in (len(rows[0]), len(rows)))
        padding = rows[0][0].like(0)
        padded = [x for row in rows for x in row + [padding] * (width - len(row))]
        padded += [padding] * (width * height - len(padded))
        return shuffles.split(shuffles.totals(padded), width)[: len(rows)]


@dataclass(frozen=True)
class DotsDriver(Driver):
    dots: Dots
    pack_thin: PackLines

    def multiply(self, f: Function, task: Task, item: Value) -> None:
        sums, slot = task.patch(item).sums, Slot.A if self.dots.wide_is_a else Slot.B
        alike = self.dots.wide.stored.itemsize == self.dots.thin.stored.itemsize
        skew = CACHE_LINE - 1 if alike and not self.dot.sums.is_float else 0
        for slab in task.slabs():
            task.report(task.rows * task.columns, slab.depth)
            a = (task.rows_of_a(item, slab, 0, task.rows), task.row_terms, task.block.row)
            b = (task.columns_of_b(item, slab), task.column_sums, task.block.column)
            (wide, wide_sums, _), (thin, thin_sums, start) = (a, b) if slot == Slot.A else (b, a)
            # Skewed as the wide lines are, so that their lead-in aligns these too.
            shift = task.block.matrix[slot].to(I64) & skew
            packed = task.packed_a + shift
            with task.unless_just_packed(thin, start * CACHE_LINE + shift):
                task.pack(self.pack_thin, thin, packed, task.line_stride, thin_sums, slab)
            most = self.dots.most_thin
            step = self.dot.sums.itemsize if self.dots.wide_is_a else task.sums_stride
            with f.loop(0, thin.lines, most) as t:
                first, count = packed + t * task.line_stride, (thin.lines - t).min(most)
                some = thin._replace(origin=first, line_stride=task.line_stride, lines=count)
                is_first = t.eq(0).to(I64)
                to = _Sums(sums + t * step, task.sums_stride, wide_sums, is_first, slab.resume)
                f.run(self.dots, wide_lines=wide, thin_lines=some, to=to)
        task.finish(item, task.patch(item))


class DotProducts(CpuKernel):
    method = "dots"

    def layout_refusal(self, problem: Problem) -> str | None:
        contiguous = Step.UNIT in (problem.a.across, problem.b.down)
        return None if contiguous else "needs a row-major A or a column-major B"

    @staticmethod
    def _wide_is_a(problem: Problem) -> bool:
        b_would_do = problem.b.down == Step.UNIT and problem.m <= problem.n
        return problem.a.across == Step.UNIT and not b_would_do

    def _most_thin(self, thin: int) -> int:
        """The accumulators take half of the registers."""
        return fit(thin, self.target.registers // 2 // (_WIDE * self.dot.registers), 1)

    def cycles(self, problem: Problem) -> float:
        dot, seen = self.dot, problem if self._wide_is_a(problem) else problem.transposed()
        thin, steps = seen.n, ceil_div(problem.k, dot.elements)
        wide, passes = round_up(seen.m, _WIDE), ceil_div(thin, self._most_thin(seen.n))
        loading = COSTS.dots_load + cost.converting(seen.a, dot.factor(seen.a.format))
        step = max(COSTS.dots_multiply * thin * dot.cycles, loading * passes)
        if passes > 1 and steps > 64:  # the thin lines no longer stay in L1
            step += COSTS.dots_spilled * thin
        reducing = COSTS.dots_reduce * thin * dot.registers + COSTS.dots_pass * passes
        cycles = COSTS.dots + wide * (steps * step + reducing)
        cycles += wide * passes * cost.short_loads(self.target, seen.a, problem.k, dot.elements)
        return cycles + self._packing(problem).cycles + cost.epilogue(dot, problem)

    def _packing(self, problem: Problem) -> cost.Packing:
        seen = problem if self._wide_is_a(problem) else problem.transposed()
        return cost.pack_lines(self.target, self.dot, seen.b.transposed(), seen.n, seen.k)

    def repeated_cycles(self, problem: Problem) -> float:
        return self._packing(problem).cycles

    def schedule(self, problem: Problem) -> Schedule:
        target, dot, caches = self.target, self.dot, host.caches()
        wide_is_a = self._wide_is_a(problem)
        seen = problem if wide_is_a else problem.transposed()
        # The wide operand gives way on signedness: its correction needs only the thin one's sums.
        wide, thin = self.readers(seen)
        thin_lines = fit(seen.n, 32, 1)
        unit = max(dot.lanes, _WIDE)
        deepest = min(caches.l2 // 8 // (thin_lines * thin.result.itemsize), MAX_KC)
        depth = fit(problem.k, min(deepest, (dot.max_steps - 1) * dot.elements), dot.elements)
        room = _MAX_SUMS // max(thin_lines, dot.lanes * wide_is_a)
        if thin_lines > self._most_thin(seen.n):  # later passes must find the wide lines in L2
            room = min(room, caches.l2 * 2 // 5 // (depth * wide.stored.itemsize))
        wide_lines = fit(seen.m, room, unit)
        rows, columns = (wide_lines, thin_lines) if wide_is_a else (thin_lines, wide_lines)
        offset = {"a_offset" if wide_is_a else "b_offset": wide.offset}
        line = seen.k * wide.stored.itemsize
        far = is_far(seen.m, seen.k, wide.stored.itemsize)
        adjacent = not far and (thin_lines > 2 or line <= _SHORT)
        dots = Dots(
            target=target,
            dot=dot,
            wide=wide,
            thin=Reader.plain(thin.result),
            most_thin=self._most_thin(seen.n),
            wide_is_a=wide_is_a,
            summing=bool(seen.b_zero),
            adjacent=adjacent,
            realigns=not adjacent and line > _SHORT and not dot.sums.is_float,
            # Hardware alone keeps up with long lines that are multiplied only once.
            lookahead=_LOOKAHEAD * (far and (thin_lines > 1 or line <= 2 * _SHORT)),
        )
        summing = bool(wide.offset or seen.a_zero)
        pack_thin = PackLines(target, dot, thin, self._packing(problem).order, summing)
        finish = Epilogue.of(target, problem, dot, **offset, folded=False)
        driver = DotsDriver(target, dot, finish, problem.accumulate, dots, pack_thin)
        line_bytes = depth * thin.result.itemsize + CACHE_LINE  # a lead-in shifts the last load
        padded = wide_lines + wide_lines // _SLACK + 2 * _WIDE
        sizes = (padded, columns) if wide_is_a else (rows, padded)
        scratch = lay_out_scratch(
            dot, *sizes, lines=thin_lines, line_bytes=line_bytes, has_sums=True
        )
        mr, nr = (unit, thin_lines) if wide_is_a else (thin_lines, unit)
        tasks = 4 if problem.k <= depth else 1  # across slabs, each task packs the thin lines anew
        return Schedule(
            driver, scratch, rows, columns, kc=depth, mr=mr, nr=nr, tasks_per_thread=tasks
        )
