"""From raw sums to results: zero points, bias, the output stage and the store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.codegen import halves
from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.routine import Routine, Target
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import F16, I32, I64, POINTER, DType, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.isa.wide import is_widened
from lowgemm.cpu.kernels import panels, stages, top
from lowgemm.cpu.kernels.abi import Block, Job, Launch, Slot, layouts_by_slot
from lowgemm.cpu.kernels.check import Settle, doubtful
from lowgemm.model.numbers import Range
from lowgemm.model.problem import Check, Layout, Problem, StageKind, Step


def is_needed(problem: Problem, dot: Dot) -> bool:
    """False where a kernel's sums are the result, and can be written straight to `out`."""
    out = problem.out
    fits = out.across == Step.UNIT and out.dtype.itemsize == dot.sums.itemsize
    plain = fits and not (problem.stage or problem.check or is_widened(dot))
    return not plain or any(layouts_by_slot(problem)[Slot.A_ZERO :])


class Patch(NamedTuple):
    """A rectangle of a block, with the addresses of its first sums."""

    row: Value
    rows: Value
    column: Value
    columns: Value
    sums: Value
    sums_stride: Value
    row_sums: Value
    column_sums: Value

    def part(self, dot: Dot, row: Value, rows: Value, column: Value, columns: Value) -> Patch:
        return Patch(
            *(self.row + row, rows, self.column + column, columns),
            self.sums + row * self.sums_stride + column * dot.sums.itemsize,
            self.sums_stride,
            self.row_sums + row * dot.line_sums.itemsize,
            self.column_sums + column * dot.line_sums.itemsize,
        )


@dataclass(frozen=True)
class Epilogue(Routine):
    """Finishes a patch, while its sums are still in the nearest cache.

    The kernel has multiplied a' = a + a_offset by b' = b + b_offset. With za and zb the zero
    points plus those offsets, the result is
        sum(a' b') - za * sum(b') - zb * (sum(a') - K * za).
    All of it wraps, so whatever fits in the end is right.
    """

    sums: DType
    line_sums: DType
    sum_type: DType
    layouts: tuple[Layout | None, ...]  # by slot
    stage: StageKind | None
    accumulate: bool
    a_offset: int
    b_offset: int
    folded: bool  # whether the kernel has already taken away a_offset * sum(b')
    check: Check | None
    settle: Settle | None

    # the job, the block, the matrix of the batch, and a `Patch`
    parameters = (POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64, POINTER, POINTER)

    @classmethod
    def of(
        cls, target: Target, problem: Problem, dot: Dot, a_offset: int, b_offset: int, folded: bool
    ) -> Epilogue:
        # Rows are found by their stride in any case, so a unit step down needs no code of its own.
        layouts = [
            x and x._replace(down=x.down and Step.STRIDED) if slot >= Slot.OUT else None
            for slot, x in enumerate(layouts_by_slot(problem))
        ]
        return cls(
            target,
            dot.sums,
            dot.line_sums,
            problem.sum_type,
            tuple(layouts),
            problem.stage,
            problem.accumulate,
            a_offset,
            b_offset,
            folded,
            problem.check,
            problem.check and _settle(target, problem, problem.check, dot),
        )

    def emit(self, f: Function, *args: Value) -> None:
        job, block, item, patch = (
            Ref(f, args[0], Job),
            Ref(f, args[1], Block),
            args[2],
            Patch(*args[3:]),
        )
        corner = (item, block.row + patch.row, block.column + patch.column)
        arrays = {
            slot: _Array(f, layout, job.views[slot], block.matrix[slot], *corner)
            for slot, layout in enumerate(self.layouts)
            if layout
        }
        depth, lanes = job.k.to(self.sum_type), self.target.vector_bytes // self.sums.itemsize

        def finish_columns(span: Span) -> None:
            fixed = {slot: x.load(span, 0) for slot, x in arrays.items() if not x.layout.down}
            b_sums = None
            if Slot.A_ZERO in arrays or (self.a_offset and not self.folded):
                address = patch.column_sums + span.start * self.line_sums.itemsize
                b_sums = f.load(address, self.line_sums, span.width, count=span.count)

            def finish_row(row: Value) -> None:
                @functools.cache
                def read(slot: int) -> Value:
                    return fixed[slot] if slot in fixed else arrays[slot].load(span, row)

                address = patch.sums + row * patch.sums_stride + span.start * self.sums.itemsize
                total = f.load(address, self.sums, span.width).to(self.sum_type)
                a_sum = patch.row_sums + row * self.line_sums.itemsize
                for term in self._terms(f, read, depth, a_sum, b_sums):
                    total += term
                if self.check and self.settle:
                    addends = [
                        read(x) for x in (Slot.BIAS, Slot.OUT) if self.settle.types[x] is not None
                    ]
                    doubts = doubtful(Ref(f, job.launch, Launch).margins, total, addends)
                    with f.when(doubts.any()), f.each_lane(doubts, span.count) as lane:
                        place = (item, corner[1] + row, corner[2] + span.start + lane)
                        f.run(self.settle, *args[:2], *place)
                    if not self.check.stores:
                        return
                    total = sum((x.to(self.sum_type) for x in addends), total)
                    total = total.to(I32) if self.stage else total
                if self.stage is None or self.stage.name != "top":
                    arrays[Slot.OUT].store(span, row, self._finish(total, read))
                else:
                    slots = {name: x for x, name in enumerate(self.stage.parameters, Slot.STAGE)}
                    terms = {name: read(x) for name, x in slots.items() if name.endswith("_term")}
                    rank, threshold = (
                        top.ranks(self.stage.variant, total, terms),
                        read(slots["threshold"]),
                    )
                    top.offer(
                        f,
                        rank,
                        threshold,
                        span,
                        block.seat,
                        lambda name, lane: arrays[slots[name]].element(span, row, lane),
                    )

            with f.loop(0, patch.rows) as row:
                finish_row(row)

        # Four vectors of sums narrow to one whole vector of bytes.
        for span in f.spans(patch.columns, [4 * lanes, 2 * lanes], tail=lanes):
            finish_columns(span)

    def _terms(
        self,
        f: Function,
        read: Callable[[int], Value],
        depth: Value,
        a_sum_address: Value,
        b_sums: Value | None,
    ) -> list[Value]:
        def term(slot: Slot) -> Value:
            # A check looks at the product before anything is added to it.
            if self.layouts[slot] is None or (self.check and slot in (Slot.BIAS, Slot.OUT)):
                return f.constant(0, self.sum_type)
            shift = self.check.shifts[slot - Slot.A_ZERO] if self.check else 0
            return read(slot).without_low_bits(shift).to(self.sum_type)

        terms = []
        # The part that is usually the same for all rows is kept apart, to be hoisted.
        if b_sums is not None:
            a_zero = term(Slot.A_ZERO) + (0 if self.folded else self.a_offset)
            terms.append(term(Slot.BIAS) - a_zero * b_sums.to(self.sum_type))
        elif self.layouts[Slot.BIAS]:
            terms.append(term(Slot.BIAS))
        if self.layouts[Slot.B_ZERO] or self.b_offset:
            a_sum = f.load(a_sum_address, self.line_sums).to(self.sum_type)
            shortfall = depth * (term(Slot.A_ZERO) + self.a_offset) - a_sum
            terms.append((term(Slot.B_ZERO) + self.b_offset) * shortfall)
        if self.accumulate:
            terms.append(term(Slot.OUT))
        return terms

    def _finish(self, total: Value, read: Callable[[int], Value]) -> Value:
        if self.stage is None:
            return total
        named = {name: read(slot) for slot, name in enumerate(self.stage.parameters, Slot.STAGE)}
        if self.stage.variant == "with_beta":
            named["previous"] = read(Slot.OUT)
        return stages.apply(self.stage, total, named)


def _settle(target: Target, problem: Problem, given: Check, dot: Dot) -> Settle:
    types = [x and x.dtype for x in layouts_by_slot(problem)[: Slot.STAGE]]
    if problem.packed:
        types[Slot.B] = panels.panel_type(problem.factors[1])
    if not problem.accumulate:
        types[Slot.OUT] = None
    limits = Range.of_type(given.fits)
    return Settle(target, dot, tuple(types), problem.packed, limits, given.bits)


class _Array:
    """One view, from the first row and column that the epilogue works on."""

    def __init__(
        self,
        f: Function,
        layout: Layout,
        view: Ref,
        matrix: Value,
        item: Value,
        row: Value,
        column: Value,
    ) -> None:
        self.f, self.layout, self.down, self.across = f, layout, view.down, view.across
        offset = item * view.item + row * self.down + column * self.across
        self.origin = matrix + offset
        self.stride = self.across if layout.across == Step.STRIDED else None

    def _address(self, span: Span, row: Value | int) -> Value:
        step = self.layout.dtype.itemsize if self.layout.across == Step.UNIT else self.across
        address: Value = self.origin + span.start * step + self.down * row
        return address

    def element(self, span: Span, row: Value, lane: Value) -> Value:
        address: Value = self._address(span, row) + lane * self.across
        return address

    def load(self, span: Span, row: Value | int) -> Value:
        lanes = span.width if self.layout.across else 1
        address, dtype = self._address(span, row), halves.carrier(self.layout.dtype)
        value = self.f.load(address, dtype, lanes, count=span.count, stride=self.stride)
        return halves.widen(self.f.target, value) if self.layout.dtype == F16 else value

    def store(self, span: Span, row: Value, value: Value) -> None:
        dtype = self.layout.dtype
        value = halves.narrow(self.f.target, value) if dtype == F16 else value.to(dtype)
        self.f.store(self._address(span, row), value, count=span.count, stride=self.stride)
