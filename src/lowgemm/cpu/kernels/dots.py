"""The method for one thin operand against a wide one whose lines are contiguous.

That is few columns against a row-major A, or few rows against `weight.T`. The wide operand is read
once, in place, as plain dot products along K; the thin one is packed to match.
"""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu import host
from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import CACHE_LINE, Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels.driver import (
    Driver,
    Schedule,
    Task,
    fit,
    lay_out_scratch,
    padded_stride,
    round_up,
)
from lowgemm.cpu.kernels.epilogue import Epilogue
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.packing import Order, PackLines
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.kernels.tile import store_sums
from lowgemm.model.problem import Problem, Step
from lowgemm.cpu.kernels.tiled import T

_WIDE = 4  # lines of the wide operand read together


@dataclass(frozen=True)
class Dots(Routine):
    """Writes sums in whole groups of `_WIDE` lines, so they need that much padding."""

    dot: Dot
    wide: Reader
    thin: Reader
    wide_is_a: bool
    summing: bool  # whether the epilogue wants the sums of the wide lines
    prefetch: int

    # depth; the wide lines, their number and stride; the same for the thin; sums and their stride;
    # the wide lines' own sums; whether to add to both
    parameters = (I64, POINTER, I64, I64, POINTER, I64, I64, POINTER, I64, POINTER, I64)

    def emit(self, f: Function, depth: Value, *args: Value) -> None:
        wide, wide_count, wide_stride, thin, thin_count, thin_stride = args[:6]
        sums, sums_stride, wide_sums, add = args[6:]
        most, size = self.target.registers // 8, self.dot.sums.itemsize
        with f.loop(0, wide_count, _WIDE) as w, f.loop(0, thin_count, most) as t:
            lines = [wide + (w + i).min(wide_count - 1) * wide_stride for i in range(_WIDE)]
            row, column = (w, t) if self.wide_is_a else (t, w)
            corner = sums + row * sums_stride + column * size
            for count in f.switch((thin_count - t).min(most), range(1, most + 1)):
                others = [thin + (t + i) * thin_stride for i in range(count)]
                accs, totals = self._multiply(f, depth, lines, others, wide_stride)
                results = [(corner + sums_stride * i, [x]) for i, x in enumerate(self._reduce(f, accs))]
                for adding in f.either(add.ne(0)):
                    store_sums(f, results, None, adding)
                    if self.summing:
                        with f.when(t.eq(0)):
                            own = (wide_sums + w * I32.itemsize, [shuffles.totals(totals)])
                            store_sums(f, [own], None, adding)

    def _multiply(
        self, f: Function, depth: Value, lines: list[Value], others: list[Value], stride: Value
    ) -> tuple[list[list[Value]], list[Value]]:
        """Accumulators by wide line and thin line, and those of the wide lines' own sums."""
        dot = self.dot
        accs = [[f.variable(dot.zero(f)) for _ in others] for _ in lines]
        totals = [f.variable(dot.zero(f)) for _ in lines]
        for ks in f.spans(depth, [dot.elements], tail=dot.elements):
            thin_offset = ks.start * self.thin.stored.itemsize
            thin = [self.thin.load(f, other + thin_offset, ks.width) for other in others]
            for line, row, total in zip(lines, accs, totals, strict=True):
                address = line + ks.start * self.wide.stored.itemsize
                wide = self.wide.load(f, address, ks.width, ks.count)
                if self.prefetch:
                    f.prefetch(address + stride * (_WIDE * T("DD", 1)), self.prefetch)
                for acc, other in zip(row, thin, strict=True):
                    acc.set(dot.multiply(f, acc, wide, other))
                if self.summing:
                    total.set(dot.add_up(f, total, wide))
        return [[acc.get() for acc in row] for row in accs], [total.get() for total in totals]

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
        sums = task.sums(item)
        for slab in task.slabs():
            a = (task.rows_of_a(item, slab, 0, task.rows), task.row_sums, task.block.row)
            b = (task.columns_of_b(item, slab), task.column_sums, task.block.column)
            (wide, wide_sums, _), (thin, thin_sums, start) = (a, b) if self.dots.wide_is_a else (b, a)
            with task.unless_just_packed(thin, start):
                task.pack(self.pack_thin, thin, task.packed_a, task.line_stride, thin_sums, slab)
            f.run(
                self.dots,
                *(slab.depth, wide.origin, wide.lines, wide.line_stride),
                *(task.packed_a, thin.lines, task.line_stride),
                *(sums, task.sums_stride, wide_sums, slab.resume),
            )
        task.finish(item, 0, task.rows, sums, task.row_sums, task.column_sums)


class DotProducts(CpuKernel):
    method = "dots"

    def layout_refusal(self, problem: Problem) -> str | None:
        contiguous = Step.UNIT in (problem.a.across, problem.b.down)
        return None if contiguous else "needs a row-major A or a column-major B"

    @staticmethod
    def _wide_is_a(problem: Problem) -> bool:
        return problem.a.across == Step.UNIT and (problem.b.down != Step.UNIT or problem.m > problem.n)

    def cycles(self, problem: Problem) -> float:
        dot, seen = self.dot, problem if self._wide_is_a(problem) else problem.transposed()
        wide, thin, steps = round_up(seen.m, _WIDE), seen.n, -(-problem.k // dot.elements)
        passes = -(-thin // (self.target.registers // 8))
        cycles = 30 + wide * (steps * max(thin * dot.cycles * 1.15, passes) + thin + 3 * passes)
        cycles += self.packing_cycles(Order.of_columns(seen.b), Order.ALONG_LINES, thin, problem.k)
        return cycles + self.epilogue_cycles(problem)

    def schedule(self, problem: Problem) -> Schedule:
        target, dot, caches, wide_is_a = self.target, self.dot, host.caches(), self._wide_is_a(problem)
        seen = problem if wide_is_a else problem.transposed()
        # The wide operand gives way on signedness: its correction needs only the thin one's sums.
        wide, thin = self.readers(seen)
        thin_lines = fit(seen.n, 32, 1)
        wide_lines = fit(seen.m, 2048 // max(thin_lines, dot.lanes * wide_is_a), dot.lanes)
        depth = fit(problem.k, T("DK", 128) * 1024 // (thin_lines * thin.result.itemsize), dot.elements)
        rows, columns = (wide_lines, thin_lines) if wide_is_a else (thin_lines, wide_lines)
        offsets = (wide.offset, 0) if wide_is_a else (0, wide.offset)
        driver = DotsDriver(
            target,
            dot,
            Epilogue.of(target, problem, dot, *offsets, folded=False),
            problem.accumulate,
            Dots(target, dot, wide, Reader.plain(thin.result), wide_is_a, bool(seen.b_zero), T("DP", 0)),
            PackLines(target, dot, thin, Order.of_columns(seen.b), bool(wide.offset or seen.a_zero)),
        )
        line_stride = padded_stride(depth * thin.result.itemsize)
        sums_stride = padded_stride(round_up(columns, dot.lanes) * dot.sums.itemsize)
        scratch = lay_out_scratch(
            line_stride,
            sums_stride,
            a=round_up(thin_lines, dot.lanes) * line_stride,
            sums=rows * sums_stride,
            row_sums=round_up(rows, dot.lanes) * I32.itemsize,
            column_sums=round_up(columns, dot.lanes) * I32.itemsize,
        )
        units = (dot.lanes, thin_lines) if wide_is_a else (thin_lines, dot.lanes)
        return Schedule(driver, scratch, rows, columns, *units, depth, rows, 4)
