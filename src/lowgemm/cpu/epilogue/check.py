"""The overflow check: deciding from an estimate of each sum whether it fits the result.

`model/estimates.py` explains the estimates. Where one leaves a doubt, that element is summed again
on its own, in as many bits as it can need.
"""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.abi import BlockRef, Finding, JobRef, Launch, Stop
from lowgemm.cpu.codegen import Function, Ref, Routine, Target, Value
from lowgemm.cpu.epilogue.site import Corner, Site
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.panels import Storage, storage_for
from lowgemm.model.epilogue import Operation
from lowgemm.model.estimates import FLOAT_ERROR, Check
from lowgemm.model.formats import F32, I64, Format, integer
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range

_STEPS_PER_POLL = 1 << 16


def check(at: Site, x: Value, operation: Operation) -> Value:
    """An infinity or a NaN on the way leaves a doubt too."""
    f, real, margins = at.f, x.to(F32), Ref(at.f, at.job.launch, Launch).margins
    centre, margin = real * margins.scale, abs(real) * margins.spread + margins.slack
    for addend in at.operands(operation, like=real):
        centre, margin = centre + addend, margin + abs(addend) * FLOAT_ERROR
    doubtful = ~((centre + margin < margins.above) & (centre - margin > margins.below))
    with f.when(doubtful.any()), f.each_lane(doubtful, at.span.count) as lane:
        item, row, column = at.corner
        element = Corner(item, row + at.row, column + at.span.start + lane)
        f.run(at.callee, job=at.job, block=at.block, element=element)
    return x


@dataclass(frozen=True)
class Settle(Routine):
    """Cancels the job unless one element fits, and leaves a `Finding`."""

    dot: Dot
    stored: tuple[Format | None, ...]  # by slot; None for what adds nothing
    storage: Storage | None  # of a packed B
    check: Check

    @classmethod
    def of(cls, target: Target, problem: Problem, dot: Dot) -> Settle | None:
        if (operation := problem.epilogue[0]).name != "check":
            return None
        formats = [x and x.format for x in problem.layouts[: Slot.PARAMETERS]]
        if Slot.OUT not in operation.operands:
            formats[Slot.OUT] = None
        storage = storage_for(problem) if problem.packed else None
        return cls(target, dot, tuple(formats), storage, operation.option)

    def emit(self, f: Function, job: JobRef, block: BlockRef, element: Corner) -> None:
        cancelled, total = job.field("cancelled").address, f.constant(0, integer(32, signed=True))
        with f.when(f.atomic_load(cancelled).ne(0)):
            f.ret()
        if self.check.bits:
            total = self._sum(f, job, block, element).to(total.format)
            low, high = Range.of_format(self.check.fits)
            with f.when((total >= low) & (total <= high)):
                f.ret()
        with f.when(f.atomic("or", cancelled, Stop.MAY_NOT_FIT).eq(0)):
            finding = Ref(f, Ref(f, job.launch, Launch).finding, Finding)
            finding.stopped = 1
            f.store(finding.total.address, total)

    def _sum(self, f: Function, job: Ref, block: Ref, element: Corner) -> Value:
        wide, (item, row, column) = integer(self.check.bits // 8, signed=True), element

        def load(slot: Slot, offset: Value) -> Value:
            if (format := self.stored[slot]) is None:
                return f.constant(0, wide)
            address = block.matrix[slot] + item * job.views[slot].item + offset
            return f.convert(f.load(address, format), wide)

        a_zero, b_zero, bias, out = (
            load(slot, row * job.views[slot].down + column * job.views[slot].across)
            for slot in (Slot.A_ZERO, Slot.B_ZERO, Slot.BIAS, Slot.OUT)
        )
        a, b, total = job.views[Slot.A], job.views[Slot.B], f.variable(bias + out)
        with f.loop(0, job.k, _STEPS_PER_POLL) as start:
            with f.loop(start, job.k.min(start + _STEPS_PER_POLL)) as k:
                x = load(Slot.A, row * a.down + k * a.across)
                if self.storage:
                    matrix = block.matrix[Slot.B] + item * b.item
                    y = self.storage.element(f, matrix, job.k, job.n, k, column).to(wide)
                else:
                    y = load(Slot.B, k * b.down + column * b.across)
                total.set(total + (x - a_zero) * (y - b_zero))
            with f.when(job.poll.ne(0)):
                stopped = f.call_address(job.poll, I64, job.address, 0)
                self.dot.begin(f)  # a signal handler may have used the same registers
                with f.when(stopped.ne(0)):
                    f.ret()
        return total.get()
