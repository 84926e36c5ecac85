"""The routine that finishes a patch of sums: it corrects them, and runs the operations."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lowgemm.cpu.abi import BlockRef, JobRef
from lowgemm.cpu.codegen import Function, Routine, Target, Value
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
        raw = problem.sums if problem.b.format.scales else dot.sums
        return cls(
            *(target, raw, dot.line_sums, problem.sums, tuple(layouts), problem.epilogue),
            *(problem.shifts, a_offset, b_offset, folded, Settle.of(target, problem, dot)),
        )

    def emit(self, f: Function, job: JobRef, block: BlockRef, item: Value, patch: Patch) -> None:
        corner = Corner(item, block.row + patch.row, block.column + patch.column)
        cursors = {
            slot: Cursor(f, layout, job.views[slot], block.matrix[slot], corner)
            for slot, layout in enumerate(self.layouts)
            if layout
        }
        depth, lanes = job.k.to(self.sums), self.target.vector_bytes // self.raw.itemsize
        cases: Iterable[bool] = [False]
        if any(operation.name == "restore" for operation in self.operations):
            cases = f.either(quantizing.any_extreme(f, patch.row_terms, patch.rows))
        for careful in cases:
            # Four vectors of sums narrow to one whole vector of bytes.
            for span in f.spans(patch.columns, [] if careful else [4 * lanes, 2 * lanes], lanes):
                fixed = {slot: x.load(span, 0) for slot, x in cursors.items() if not x.layout.down}
                b_sums = None
                if Slot.A_ZERO in cursors or (self.a_offset and not self.folded):
                    address = patch.column_sums + span.start * self.line_sums.itemsize
                    b_sums = f.load(address, self.line_sums, span.width, count=span.count)
                with f.loop(0, patch.rows) as row:
                    place = (f, job, block, patch, corner, cursors, span, row)
                    self._finish(Site(*place, dict(fixed), careful, self.settle), depth, b_sums)

    def _finish(self, at: Site, depth: Value, b_sums: Value | None) -> None:
        f, patch, operations = at.f, at.patch, list(self.operations)

        def zero_point(slot: Slot) -> Value:
            if self.layouts[slot] is None:
                return f.constant(0, self.sums)
            return at.read(slot).without_low_bits(self.shifts[slot - Slot.A_ZERO]).to(self.sums)

        address = patch.sums + at.row * patch.sums_stride + at.span.start * self.raw.itemsize
        x = f.load(address, self.raw, at.span.width).to(self.sums)
        if b_sums is not None:
            a_zero = zero_point(Slot.A_ZERO) + (0 if self.folded else self.a_offset)
            term = -(a_zero * b_sums.to(self.sums))
            if operations[0] == ADD_BIAS:  # both are usually the same in all rows, and are hoisted
                term = OPERATIONS["add"](at, term, operations.pop(0))
            x += term
        if self.layouts[Slot.B_ZERO] or self.b_offset:
            a_sum = f.load(patch.row_terms + at.row * self.line_sums.itemsize, self.line_sums)
            shortfall = depth * (zero_point(Slot.A_ZERO) + self.a_offset) - a_sum.to(self.sums)
            x += (zero_point(Slot.B_ZERO) + self.b_offset) * shortfall
        for operation in operations:
            x = OPERATIONS[operation.name](at, x, operation)
