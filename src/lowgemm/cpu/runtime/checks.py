"""What the native entry checks on every call, because it depends on addresses or on values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Launch, Slot
from lowgemm.cpu.runtime import cpython
from lowgemm.cpu.runtime.cpython import Descr, NdArray
from lowgemm.cpu.runtime.describe import Call, extent


def _itemsize(array: Ref) -> Value:
    return Ref(array.f, array.dtype, Descr).itemsize  # type: ignore[no-any-return]


def _bounds(f: Function, array: Ref) -> tuple[Value, Value]:
    """The array's first byte, and the one after its last."""
    low, high = f.variable(array.data.to(I64)), f.variable(array.data.to(I64) + _itemsize(array))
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
            (size, stride), covered = extent(out, axis), f.variable(_itemsize(out))
            with f.loop(0, ndim) as other:
                other_size, other_stride = extent(out, other)
                with f.when(other.ne(axis) & (abs(other_stride) <= abs(stride))):
                    covered.set(covered + (other_size - 1) * abs(other_stride))
            with f.when((size > 1) & (abs(stride) < covered)):
                f.ret(0)
        f.ret(1)


@dataclass(frozen=True)
class GuardsHold(Routine):
    """Returns 1 if the values of a call lie in the ranges that its launch was proved for."""

    parameters = (POINTER, POINTER)  # the call and the launch
    returns = I64

    def emit(self, f: Function, call_address: Value, launch: Value) -> None:
        call = Ref(f, call_address, Call)
        with f.loop(0, call.job.slots) as slot:
            guard = Ref(f, launch, Launch).guards[slot]

            def check(first: Value, count: Value | int, stride: Value | int) -> None:
                inside = f.call_address(guard.scan, I64, first, count, stride, guard.low, guard.high)
                with f.when(inside.eq(0)):
                    f.ret(0)

            with f.when(guard.scan.ne(0)):
                for is_array in f.either(call.arrays[slot].ne(0)):
                    if is_array:
                        for run in _runs(f, Ref(f, call.arrays[slot], NdArray)):
                            check(*run)
                    else:
                        check(call.job.views[slot].data, 1, 8)
        f.ret(1)


def _runs(f: Function, array: Ref) -> Iterator[tuple[Value, Value, Value]]:
    """Cover an array's distinct elements with evenly spaced runs: (first, count, stride)."""
    ndim, total = array.ndim.to(I64), f.variable(1)
    inner, count, stride = f.variable(-1), f.variable(1), f.variable(_itemsize(array))

    def distinct(axis: Value) -> tuple[Value, Value]:
        size, step = extent(array, axis)
        return step.eq(0).select(size.min(1), size), step

    with f.loop(0, ndim) as axis:
        size, step = distinct(axis)
        total.set(total * size)
        with f.when((size > 1) & ((inner < 0) | (abs(step) < abs(stride)))):
            inner.set(axis)
            count.set(size)
            stride.set(step)
    with f.when((array.flags & cpython.CONTIGUOUS).ne(0)):
        count.set(total.max(1))
    with f.loop(0, total // count) as number:
        first, rest = f.variable(array.data), f.variable(number)
        with f.when(number > 0), f.loop(0, ndim) as axis, f.when(axis.ne(inner)):
            size, step = distinct(axis)
            first.set(first + rest % size * step)
            rest.set(rest // size)
        yield first.get(), count.get(), stride.get()
