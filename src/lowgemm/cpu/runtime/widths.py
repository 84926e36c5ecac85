"""Putting into a call's key how wide its integers are.

That decides which kernels may take wide operands, and whether the result can overflow. Bytes are
scanned only as the operands of a large product, on a CPU that can gain from it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, DType, Value
from lowgemm.cpu.kernels import scan
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.cpu.runtime import cpython
from lowgemm.cpu.runtime.cpython import Descr, NdArray, extent, itemsize
from lowgemm.cpu.runtime.describe import Arguments, Call

_INTEGERS = [np.dtype(code) for code in "bBhHiIlLqQ"]  # NumPy numbers them consecutively
_WRAP = sys.intern("wrap")
_LARGE = 96  # rows, columns and depth from which a scan of bytes costs under a tenth of the product
_MOST_BYTES = 1 << 29  # a larger operand may be on disk, where a second pass is dear
_ELEMENTS_UNDER_GIL = 1 << 15

# A `Scan` for each type, compiled when that type is first seen.
_scanners = (ctypes.c_void_p * (_INTEGERS[-1].num + 1))()


def lacks_scanner(dtype: DType) -> bool:
    return dtype in _INTEGERS and not _scanners[dtype.num]


def set_scanner(dtype: DType, address: int) -> None:
    for alias in _INTEGERS:
        if alias == dtype:
            _scanners[alias.num] = address


@dataclass(frozen=True)
class MeasureWidths(Routine):
    """Returns 0 if a scanner is missing."""

    parameters = (POINTER, POINTER)  # the arguments, and the call that describes them
    returns = I64

    def imports(self) -> dict[str, int]:
        known = {"scanners": ctypes.addressof(_scanners), "wrap": id(_WRAP), "false": id(False)}
        return known | cpython.addresses(["PyEval_SaveThread", "PyEval_RestoreThread"])

    def emit(self, f: Function, arguments: Value, call_address: Value) -> None:
        call, options = Ref(f, call_address, Call), Ref(f, arguments, Arguments).options
        checked, accumulates = options[1].ne(f.symbol("wrap")), options[2].ne(f.symbol("false"))
        with f.loop(0, call.job.slots.min(Slot.STAGE)) as slot:
            number = call.key.types[slot].to(I64) - 1
            matters = (slot < Slot.OUT) | checked & (slot.ne(Slot.OUT) | accumulates)
            job, scanner = (
                call.job,
                f.load(f.symbol("scanners") + number.max(0).min(_INTEGERS[-1].num) * 8, POINTER),
            )
            hopeful = (slot < Slot.OUT) & (job.m.min(job.n).min(job.k) >= _LARGE) & scanner.ne(0)
            hopeful &= job.m.max(job.n) <= f.constant(_MOST_BYTES) // job.k.max(_LARGE)
            hopeful &= call.key.types[Slot.A] <= _INTEGERS[-1].num + 1  # not a linear layer's
            matters &= (number > np.dtype(np.uint8).num) | hopeful
            with f.when((number >= _INTEGERS[0].num) & (number <= _INTEGERS[-1].num) & matters):
                mirrors_a = slot.eq(Slot.B) & (call.key.form & 16).ne(0)
                with f.when(mirrors_a):
                    call.key.widths[slot] = call.key.widths[Slot.A]
                with f.when(~mirrors_a):
                    self._measure(f, call, slot)
        f.ret(1)

    def _measure(self, f: Function, call: Ref, slot: Value) -> None:
        for is_array in f.either(call.arrays[slot].ne(0)):
            if is_array:
                width = self._scan(f, Ref(f, call.arrays[slot], NdArray))
            else:
                width = scan.width_of_value(f, call.job.views[slot].scalar)
            call.key.widths[slot] = width

    def _scan(self, f: Function, array: Ref) -> Value:
        number = Ref(f, array.dtype, Descr).number.to(I64)
        scanner = f.load(f.symbol("scanners") + number * POINTER.itemsize, POINTER)
        with f.when(scanner.eq(0)):
            f.ret(0)
        runs, width = _Runs(f, array), f.variable(scan.width_of_value(f, f.constant(0)))
        with cpython.without_gil(f, runs.total > _ELEMENTS_UNDER_GIL):
            for run in runs:
                width.set(scan.wider(width, f.call_address(scanner, I64, *run)))
        return width.get()


class _Runs:
    """Covers an array's distinct elements with evenly spaced runs: (first, count, stride)."""

    def __init__(self, f: Function, array: Ref) -> None:
        self.f, self.array, self.ndim = f, array, array.ndim.to(I64)
        self.total, self.inner, self.count = f.variable(1), f.variable(-1), f.variable(1)
        self.stride = f.variable(itemsize(array))
        with f.loop(0, self.ndim) as axis:
            size, step = self._distinct(axis)
            self.total.set(self.total * size)
            with f.when((size > 1) & ((self.inner < 0) | (abs(step) < abs(self.stride)))):
                self.inner.set(axis)
                self.count.set(size)
                self.stride.set(step)
        with f.when((array.flags & cpython.CONTIGUOUS).ne(0)):
            self.count.set(self.total.max(1))

    def _distinct(self, axis: Value) -> tuple[Value, Value]:
        size, step = extent(self.array, axis)
        return step.eq(0).select(size.min(1), size), step

    def __iter__(self) -> Iterator[tuple[Value, Value, Value]]:
        f = self.f
        with f.loop(0, self.total // self.count) as number:
            first, rest = f.variable(self.array.data), f.variable(number)
            with f.when(number > 0), f.loop(0, self.ndim) as axis, f.when(axis.ne(self.inner)):
                size, step = self._distinct(axis)
                first.set(first + rest % size * step)
                rest.set(rest // size)
            yield first.get(), self.count.get(), self.stride.get()
