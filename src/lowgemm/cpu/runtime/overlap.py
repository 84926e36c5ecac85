"""Whether `out` can be written in place. That depends on addresses, so every call asks."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.cpu.runtime import cpython
from lowgemm.cpu.runtime.cpython import NdArray, extent, itemsize
from lowgemm.cpu.runtime.describe import Call


def _bounds(f: Function, array: Ref) -> tuple[Value, Value]:
    """The array's first byte, and the one after its last."""
    low, high = f.variable(array.data.to(I64)), f.variable(array.data.to(I64) + itemsize(array))
    with f.loop(0, array.ndim.to(I64)) as axis:
        size, stride = extent(array, axis)
        reach = (size - 1).max(0) * stride
        low.set(low + reach.min(0))
        high.set(high + reach.max(0))
    return low.get(), high.get()


@dataclass(frozen=True)
class OutIsSeparate(Routine):
    """Returns 1 if no element of `out` can share memory with an input, or with another element."""

    parameters = (POINTER,)
    returns = I64

    def emit(self, f: Function, call_address: Value) -> None:
        call = Ref(f, call_address, Call)
        out = Ref(f, call.arrays[Slot.OUT], NdArray)
        low, high = _bounds(f, out)
        with f.loop(0, call.job.slots) as slot, f.when(slot.ne(Slot.OUT) & call.arrays[slot].ne(0)):
            other_low, other_high = _bounds(f, Ref(f, call.arrays[slot], NdArray))
            with f.when((other_low < high) & (low < other_high)):
                f.ret(0)

        # Each axis must step over all that the axes with smaller strides cover.
        ndim = out.ndim.to(I64)
        with f.when((out.flags & cpython.CONTIGUOUS).eq(0)), f.loop(0, ndim) as axis:
            (size, stride), covered = extent(out, axis), f.variable(itemsize(out))
            with f.loop(0, ndim) as other:
                other_size, other_stride = extent(out, other)
                with f.when(other.ne(axis) & (abs(other_stride) <= abs(stride))):
                    covered.set(covered + (other_size - 1) * abs(other_stride))
            with f.when((size > 1) & (abs(stride) < covered)):
                f.ret(0)
        f.ret(1)
