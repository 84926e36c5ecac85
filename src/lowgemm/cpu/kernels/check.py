"""The overflow check: deciding from an estimate of each sum whether it fits the result.

`model/estimates.py` explains the estimates. Where one leaves a doubt, that element is summed again
on its own, in as many bits as it can need.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import F32, FLAG, I64, POINTER, U8, DType, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels import panels
from lowgemm.cpu.kernels.abi import Block, Finding, Job, Launch, Slot, Stop
from lowgemm.model.estimates import FLOAT_ERROR
from lowgemm.model.numbers import Range

_STEPS_PER_POLL = 1 << 16


def doubtful(margins: Ref, estimate: Value, addends: Sequence[Value]) -> Value:
    """The lanes whose sum may not fit. An infinity or a NaN on the way leaves a doubt too."""
    real = estimate.to(F32)
    centre, margin = real * margins.scale, abs(real) * margins.spread + margins.slack
    for addend in (x.to(F32) for x in addends):
        centre, margin = centre + addend, margin + abs(addend) * FLOAT_ERROR
    fits: Value = (centre + margin < margins.above) & (centre - margin > margins.below)
    return ~fits


@dataclass(frozen=True)
class Settle(Routine):
    """Cancels the job unless one element fits, and leaves a `Finding` for Python."""

    dot: Dot
    types: tuple[DType | None, ...]  # of the slots before the stage's; None if it adds nothing
    packed: bool  # then B's type is that of its panels
    limits: Range
    bits: int  # that hold any sum; 0 to cancel without looking

    parameters = (POINTER, POINTER, I64, I64, I64)  # the job and block; the item, row and column

    def emit(self, f: Function, job_address: Value, block: Value, *place: Value) -> None:
        job, builder, wide = Ref(f, job_address, Job), f.builder, ir.IntType(256)
        cancelled, total = job.member("cancelled").address, wide(0)
        with f.when(f.atomic_load(cancelled).ne(0)):
            f.ret()
        if self.bits:
            total = builder.sext(self._sum(f, job, Ref(f, block, Block), *place), wide)
            above = builder.icmp_signed(">=", total, wide(self.limits.low))
            below = builder.icmp_signed("<=", total, wide(self.limits.high))
            with f.when(Value(builder, builder.and_(above, below), FLAG)):
                f.ret()
        with f.when(f.atomic("or", cancelled, Stop.MAY_NOT_FIT).eq(0)):
            finding = Ref(f, Ref(f, job.launch, Launch).finding, Finding)
            finding.stopped = 1
            builder.store(total, finding.total.address.raw, align=1)

    def _sum(
        self, f: Function, job: Ref, block: Ref, item: Value, row: Value, column: Value
    ) -> ir.Value:
        """NumPy has no types this wide, so this speaks to llvmlite directly."""
        builder, wide = f.builder, ir.IntType(self.bits)

        def matrix(slot: Slot) -> Value:
            first: Value = block.matrix[slot] + item * job.views[slot].item
            return first

        def load(slot: Slot, address: Value) -> ir.Value:
            dtype = self.types[slot]
            assert dtype is not None
            value = f.load(address, U8).min(1) if dtype == FLAG else f.load(address, dtype)
            return (builder.sext if dtype.kind == "i" else builder.zext)(value.raw, wide)

        def parameter(slot: Slot) -> ir.Value:
            view = job.views[slot]
            address = matrix(slot) + row * view.down + column * view.across
            return wide(0) if self.types[slot] is None else load(slot, address)

        a, b = job.views[Slot.A], job.views[Slot.B]
        line, a_step, b_step = matrix(Slot.A) + row * a.down, a.across, b.down
        first_b, b_type = matrix(Slot.B) + column * b.across, self.types[Slot.B]
        a_zero, b_zero = parameter(Slot.A_ZERO), parameter(Slot.B_ZERO)
        total, depth, n = f.stack(self.bits // 8).raw, job.k, job.n
        builder.store(builder.add(parameter(Slot.BIAS), parameter(Slot.OUT)), total, align=1)
        with f.loop(0, depth, _STEPS_PER_POLL) as start:
            stop = depth.min(start + _STEPS_PER_POLL)
            with f.loop(start, stop) as k:
                offset = k * b_step
                if self.packed and b_type is not None:
                    offset = panels.element_offset(self.dot, b_type.itemsize, depth, n, k, column)
                x = builder.sub(load(Slot.A, line + k * a_step), a_zero)
                y = builder.sub(load(Slot.B, first_b + offset), b_zero)
                earlier = builder.load(total, typ=wide, align=1)
                builder.store(builder.add(earlier, builder.mul(x, y)), total, align=1)
            with f.when(job.poll.ne(0)):
                stopped = f.call_address(job.poll, I64, job.address, 0)
                self.dot.begin(f)  # a signal handler may have used the same registers
                with f.when(stopped.ne(0)):
                    f.ret()
        return builder.load(total, typ=wide, align=1)
