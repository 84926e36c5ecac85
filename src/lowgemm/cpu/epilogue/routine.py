"""The routine that finishes a patch of sums: it corrects them, and runs the operations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lowgemm.cpu.abi import BlockRef, JobRef
from lowgemm.cpu.codegen import Function, Ref, Routine, Span, Target, Value
from lowgemm.cpu.epilogue import to_bytes
from lowgemm.cpu.epilogue.check import Settle
from lowgemm.cpu.epilogue.operations import OPERATIONS
from lowgemm.cpu.epilogue.site import Corner, Cursor, Patch, Site
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.isa.wide import is_widened
from lowgemm.cpu.operands import quantizing
from lowgemm.model.epilogue import ADD_BIAS, ADD_OUT, STORE, Operation
from lowgemm.model.formats import Format
from lowgemm.model.geometry import Layout, Slot, Step
from lowgemm.model.problem import Problem


def is_needed(problem: Problem, dot: Dot) -> bool:
    """False where a kernel's sums are the result, and can go straight to `out`."""
    out, plain = problem.out, problem.epilogue in ((STORE,), (ADD_OUT, STORE))
    fits = out.across == Step.UNIT and out.format.itemsize == dot.sums.itemsize
    return not (plain and fits) or is_widened(dot) or bool(problem.a_zero or problem.b_zero)


@dataclass(frozen=True)
class Epilogue(Routine):
    """It runs while the sums are still in the nearest cache.

    The kernel has multiplied a' = a + a_offset by b' = b + b_offset. With za and zb the zero
    points plus those offsets, the true sum is
        sum(a' b') - za * sum(b') - zb * (sum(a') - K * za).
    All of it wraps, so whatever fits in the end is right.
    """

    raw: Format  # of the kernel's sums
    line_sums: Format
    sums: Format
    layouts: tuple[Layout | None, ...]  # by slot
    operations: tuple[Operation, ...]
    shifts: tuple[int, int]
    a_offset: int
    b_offset: int
    folded: bool  # whether the kernel has already taken away a_offset * sum(b')
    settle: Settle | None

    @classmethod
    def of(
        cls,
        target: Target,
        problem: Problem,
        dot: Dot,
        *,
        a_offset: int = 0,
        b_offset: int = 0,
        folded: bool,
    ) -> Epilogue:
        # Rows are found by their stride in any case, so a unit step down needs no code of its own.
        layouts = [
            x and x._replace(down=x.down and Step.STRIDED) if slot >= Slot.OUT else None
            for slot, x in enumerate(problem.layouts)
        ]
        operations = to_bytes.merged(target, problem)
        raw = problem.sums if problem.b.format.scales else dot.sums
        return cls(
            target=target,
            raw=raw,
            line_sums=dot.line_sums,
            sums=problem.sums,
            layouts=tuple(layouts),
            operations=operations,
            shifts=problem.shifts,
            a_offset=a_offset,
            b_offset=b_offset,
            folded=folded,
            settle=Settle.of(target, problem, dot),
        )

    def emit(self, f: Function, job: JobRef, block: BlockRef, item: Value, patch: Patch) -> None:
        finisher = Finisher(self, f, job, block, item, patch)
        lanes = self.target.vector_bytes // self.raw.itemsize
        cases: Iterable[bool] = [False]
        if any(operation.name == "restore" for operation in self.operations):
            cases = f.either(quantizing.any_extreme(f, patch.row_terms, patch.rows))
        for careful in cases:
            # Four vectors of sums narrow to one whole vector of bytes.
            for span in f.spans(patch.columns, [] if careful else [4 * lanes, 2 * lanes], lanes):
                columns = finisher.columns(span, careful)
                with f.loop(0, patch.rows) as row:
                    address = patch.sums + row * patch.sums_stride + span.start * self.raw.itemsize
                    finisher.finish(columns, row, f.load(address, self.raw, span.width))


class Columns(NamedTuple):
    """What all rows of a span share."""

    site: Site
    b_sums: Value | None  # where their correction differs from row to row
    term: Value | None  # to add to the sums
    operations: tuple[Operation, ...]  # that are left after it


class Finisher:
    """Generates an epilogue's code, for sums from anywhere."""

    def __init__(
        self, epilogue: Epilogue, f: Function, job: Ref, block: Ref, item: Value, patch: Patch
    ) -> None:
        corner = Corner(item, block.row + patch.row, block.column + patch.column)
        self.cursors = {
            slot: Cursor(f, layout, job.views[slot], block.matrix[slot], corner)
            for slot, layout in enumerate(epilogue.layouts)
            if layout
        }
        self.epilogue = epilogue
        self.f = f
        self.patch = patch
        self.depth = job.k.to(epilogue.sums)
        self._place = (f, job, block, patch, corner, self.cursors)

    def columns(self, span: Span, careful: bool = False) -> Columns:
        e, f, cursors = self.epilogue, self.f, self.cursors
        fixed = {slot: x.load(span, 0) for slot, x in cursors.items() if not x.layout.down}
        at = Site(*self._place, span, f.constant(0), fixed, careful, e.settle)
        if Slot.A_ZERO not in cursors and (e.folded or not e.a_offset):
            return Columns(at, None, None, e.operations)
        address = self.patch.column_sums + span.start * e.line_sums.itemsize
        b_sums = f.load(address, e.line_sums, span.width, count=span.count)
        if Slot.A_ZERO in cursors.keys() - fixed.keys():
            return Columns(at, b_sums, None, e.operations)
        term = self._column_term(at, b_sums)
        if e.operations[0] == ADD_BIAS and Slot.BIAS in fixed:
            return Columns(at, None, OPERATIONS["add"](at, term, ADD_BIAS), e.operations[1:])
        return Columns(at, None, term, e.operations)

    def finish(self, columns: Columns, row: Value, sums: Value) -> None:
        e, at = self.epilogue, columns.site._replace(row=row, loaded=dict(columns.site.loaded))
        x = sums.to(e.sums)
        if columns.term is not None:
            x += columns.term
        if columns.b_sums is not None:
            x += self._column_term(at, columns.b_sums)
        if e.layouts[Slot.B_ZERO] or e.b_offset:
            a_sum = self.f.load(self.patch.row_terms + row * e.line_sums.itemsize, e.line_sums)
            shortfall = self.depth * (self._zero(at, Slot.A_ZERO) + e.a_offset) - a_sum.to(e.sums)
            x += (self._zero(at, Slot.B_ZERO) + e.b_offset) * shortfall
        for operation in columns.operations:
            x = OPERATIONS[operation.name](at, x, operation)

    def _column_term(self, at: Site, b_sums: Value) -> Value:
        e = self.epilogue
        return -(
            (self._zero(at, Slot.A_ZERO) + (0 if e.folded else e.a_offset)) * b_sums.to(e.sums)
        )

    def _zero(self, at: Site, slot: Slot) -> Value:
        e = self.epilogue
        if e.layouts[slot] is None:
            return self.f.constant(0, e.sums)
        return at.read(slot).without_low_bits(e.shifts[slot - Slot.A_ZERO]).to(e.sums)
