"""Putting into a call's key how wide its integers are.

That decides which kernels may take wide operands, and whether the result can overflow. Bytes are
scanned only as the operands of a large product, on a CPU that can gain from it.
"""

from __future__ import annotations

import ctypes
import enum
import sys
from ctypes import Structure, c_int64, c_void_p
from dataclasses import dataclass

import numpy as np

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I64, POINTER, U8, DType, Value
from lowgemm.cpu.kernels import scan
from lowgemm.cpu.kernels.abi import TASKS, Slot
from lowgemm.cpu.runtime import cpython, pool, progress
from lowgemm.cpu.runtime.cpython import Descr, NdArray, extent, itemsize, null
from lowgemm.cpu.runtime.describe import Arguments, Call

_INTEGERS = [np.dtype(code) for code in "bBhHiIlLqQ"]  # NumPy numbers them consecutively
_WRAP = sys.intern("wrap")
_LARGE = 96  # rows, columns and depth from which a scan of bytes costs under a tenth of the product
_MOST_BYTES = 1 << 29  # a larger operand may be on disk, where a second pass is dear
_BYTES_PER_THREAD = 256 << 10  # about 3 us
_BYTES_PER_TASK = 256 << 10  # at most
_GLANCE = 2048  # elements that the caller scans alone first, as they often settle the matter

# A `Scan` for each type, compiled when that type is first seen.
_scanners = (ctypes.c_void_p * (_INTEGERS[-1].num + 1))()


def lacks_scanner(dtype: DType) -> bool:
    return dtype in _INTEGERS and not _scanners[dtype.num]


def set_scanner(dtype: DType, address: int) -> None:
    for alias in _INTEGERS:
        if alias == dtype:
            _scanners[alias.num] = address


class Outcome(enum.IntEnum):
    MEASURED = 0
    NO_SCANNER = 1
    INTERRUPTED = 2  # with the exception set


class Scanning(Structure):
    """The scan of one array. Its distinct elements are taken as runs that are evenly spaced."""

    _fields_ = (
        *TASKS,
        ("scanner", c_void_p),
        ("array", c_void_p),
        ("inner", c_int64),  # the axis that runs follow
        ("count", c_int64),  # of a run's elements, and the bytes between them
        ("stride", c_int64),
        ("total", c_int64),
        ("per_task", c_int64),  # elements
        ("bits", c_int64),  # the two parts of the width so far
        ("flags", c_int64),
    )


def may_matter(call: Ref) -> Value:
    """False for the commonest small calls, which have no integers wider than bytes."""
    job, types = call.job, call.f.load(call.key.types.address, U8, 8)
    wide = (types > U8.num + 1) & (types <= _INTEGERS[-1].num + 1)
    worthwhile: Value = wide.any() | (job.m.min(job.n).min(job.k) >= _LARGE)
    return worthwhile


def _distinct(array: Ref, axis: Value) -> tuple[Value, Value]:
    size, step = extent(array, axis)
    return step.eq(0).select(size.min(1), size), step


@dataclass(frozen=True)
class ScanPart(Routine):
    parameters = (POINTER, I64, I64, I64)  # as `Tasks.run_task` takes them

    def emit(self, f: Function, address: Value, task: Value, *_: Value) -> None:
        job = Ref(f, address, Scanning)
        # One thread goes backwards, which leaves in its cache what the kernel reads first.
        task = job.threads.eq(1).select(job.tasks - 1 - task, task)
        array, done = Ref(f, job.array, NdArray), f.variable(task * job.per_task)
        stop, width = (done + job.per_task).min(job.total), f.variable(0)
        with f.when((job.flags & scan.SETTLED).ne(0)):
            f.ret()
        with f.when(job.poll.ne(0)):
            f.call_address(job.poll, I64, address, 0)
        with f.repeat() as leave_if:
            leave_if((done >= stop) | (width & scan.SETTLED).ne(0))
            first, skipped = f.variable(array.data), f.variable(done)
            with f.when(done >= job.count):
                skipped.set(done % job.count)
                rest = f.variable(done // job.count)
                with f.loop(0, array.ndim.to(I64)) as axis, f.when(axis.ne(job.inner)):
                    size, step = _distinct(array, axis)
                    first.set(first + rest % size * step)
                    rest.set(rest // size)
            count = (job.count - skipped).min(stop - done)
            run = (first + skipped * job.stride, count, job.stride)
            width.set(scan.wider(width, f.call_address(job.scanner, I64, *run)))
            done.set(done + count)
        f.atomic("max", job.member("bits").address, width & scan.BITS)
        f.atomic("or", job.member("flags").address, width & ~scan.BITS)


@dataclass(frozen=True)
class MeasureWidths(Routine):
    """Returns an `Outcome`."""

    scan_part: ScanPart
    share: pool.Share
    poll: progress.Poll

    parameters = (POINTER, POINTER)  # the arguments, and the call that describes them
    returns = I64

    def imports(self) -> dict[str, int]:
        known = cpython.identities(wrap=_WRAP, false=False, none=None) | pool.imports()
        scanners = {"scanners": ctypes.addressof(_scanners)}
        return known | scanners | cpython.addresses(["PyNumber_AsSsize_t"])

    def emit(self, f: Function, arguments: Value, call_address: Value) -> None:
        call, given = Ref(f, call_address, Call), Ref(f, arguments, Arguments)
        options = given.options
        checked, accumulates = options[1].ne(f.symbol("wrap")), options[2].ne(f.symbol("false"))
        with f.loop(0, call.job.slots.min(Slot.STAGE)) as slot:
            number = call.key.types[slot].to(I64) - 1
            matters = (slot < Slot.OUT) | checked & (slot.ne(Slot.OUT) | accumulates)
            job, known = call.job, number.max(0).min(_INTEGERS[-1].num)
            scanner = f.load(f.symbol("scanners") + known * POINTER.itemsize, POINTER)
            hopeful = (slot < Slot.OUT) & (job.m.min(job.n).min(job.k) >= _LARGE) & scanner.ne(0)
            hopeful &= job.m.max(job.n) <= f.constant(_MOST_BYTES) // job.k.max(_LARGE)
            hopeful &= call.key.types[Slot.A] <= _INTEGERS[-1].num + 1  # not a linear layer's
            matters &= (number > np.dtype(np.uint8).num) | hopeful
            with f.when((number >= _INTEGERS[0].num) & (number <= _INTEGERS[-1].num) & matters):
                mirrors_a = slot.eq(Slot.B) & (call.key.form & 16).ne(0)
                with f.when(mirrors_a):
                    call.key.widths[slot] = call.key.widths[Slot.A]
                with f.when(~mirrors_a):
                    self._measure(f, call, slot, given.max_threads)
        f.ret(Outcome.MEASURED)

    def _measure(self, f: Function, call: Ref, slot: Value, max_threads: Value) -> None:
        for is_array in f.either(call.arrays[slot].ne(0)):
            if is_array:
                width = self._scan(f, Ref(f, call.arrays[slot], NdArray), max_threads)
            else:
                width = scan.width_of_value(f, call.scalars[slot])
            call.key.widths[slot] = width

    def _scan(self, f: Function, array: Ref, max_threads: Value) -> Value:
        job, number = Ref.on_stack(f, Scanning), Ref(f, array.dtype, Descr).number.to(I64)
        job.scanner = f.load(f.symbol("scanners") + number * POINTER.itemsize, POINTER)
        with f.when(job.scanner.eq(0)):
            f.ret(Outcome.NO_SCANNER)
        _find_runs(f, job, array)
        job.run_task, job.team, job.poll = f.address_of(self.scan_part), null(f), null(f)
        job.flags = job.cancelled = f.constant(0)
        job.bits = scan.width_of_value(f, f.constant(0))
        nbytes = job.total * itemsize(array)
        worth = nbytes // _BYTES_PER_THREAD
        job.tasks = job.threads = f.constant(1)
        job.per_task = (worth > 0).select(_GLANCE, job.total)
        f.call_address(job.run_task, None, job.address, 0, 0, 1)

        def divide() -> None:
            job.tasks = nbytes.ceil_div(_BYTES_PER_TASK).round_up(job.threads)
            job.per_task = job.total.ceil_div(job.tasks)

        with f.when((worth > 0) & (job.flags & scan.SETTLED).eq(0)):
            job.threads = pool.threads_for(f, job, worth)
            with f.when(max_threads.ne(f.symbol("none"))):
                limit = f.call("PyNumber_AsSsize_t", I64, max_threads, null(f))  # clips
                job.threads = job.threads.min(limit)
            with pool.working(f, job, worth, self.poll):
                pool.run(f, job, self.share, divide)
            with f.when(job.cancelled.ne(0)):
                f.ret(Outcome.INTERRUPTED)
        width: Value = job.bits | (job.flags & scan.NEGATIVE)
        return width


def _find_runs(f: Function, job: Ref, array: Ref) -> None:
    job.array, job.inner, job.stride = array.address, f.constant(-1), itemsize(array)
    job.total = job.count = f.constant(1)
    with f.loop(0, array.ndim.to(I64)) as axis:
        size, step = _distinct(array, axis)
        job.total *= size
        with f.when((size > 1) & ((job.inner < 0) | (abs(step) < abs(job.stride)))):
            job.inner, job.count, job.stride = axis, size, step
    with f.when((array.flags & cpython.CONTIGUOUS).ne(0)):
        job.count = job.total
