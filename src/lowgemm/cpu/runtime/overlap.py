"""Whether `out` can be written in place. That depends on addresses, so every call asks."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import FLAG, Function, Ref, Routine, Value
from lowgemm.cpu.runtime.describe import RequestRef, extent
from lowgemm.model.formats import I64
from lowgemm.model.geometry import Slot


def bounds(f: Function, buffer: Ref) -> tuple[Value, Value]:
    """Its first byte, and the one after its last."""
    low, high = f.variable(buffer.data.to(I64)), f.variable(buffer.data.to(I64) + buffer.itemsize)
    count = f.variable(1)
    with f.loop(0, buffer.ndim) as axis:
        size, stride = extent(buffer, axis)
        count.set(count.min(size))
        reach = (size - 1).max(0) * stride
        low.set(low + reach.min(0))
        high.set(high + reach.max(0))
    return low.get(), count.eq(0).select(low, high)


def meets(
    f: Function, request: Ref, slots: Value, low: Value, high: Value, skipped: int = -1
) -> Value:
    """Whether any buffer reaches into that range of addresses."""
    found = f.variable(f.constant(0, FLAG))
    with f.loop(0, slots) as slot, f.when(slot.ne(skipped) & request.buffers[slot].code.ne(0)):
        own_low, own_high = bounds(f, request.buffers[slot])
        found.set(found | (own_low.max(low) < own_high.min(high)))
    return found


@dataclass(frozen=True)
class OutIsSeparate(Routine):
    """Returns 1 if no element of `out` can share memory with an input, or with another element."""

    returns = I64

    def emit(self, f: Function, request: RequestRef, slots: Value) -> None:
        out = request.buffers[Slot.OUT]
        low, high = bounds(f, out)
        with f.when(low.eq(high)):
            f.ret(1)
        with f.when(meets(f, request, slots, low, high, skipped=Slot.OUT)):
            f.ret(0)

        # Each axis must step over all that the axes with smaller strides cover.
        with f.loop(0, out.ndim) as axis:
            (size, stride), covered = extent(out, axis), f.variable(out.itemsize)
            with f.loop(0, out.ndim) as other:
                other_size, other_stride = extent(out, other)
                with f.when(other.ne(axis) & (abs(other_stride) <= abs(stride))):
                    covered.set(covered + (other_size - 1) * abs(other_stride))
            with f.when((size > 1) & (abs(stride) < covered)):
                f.ret(0)
        f.ret(1)
