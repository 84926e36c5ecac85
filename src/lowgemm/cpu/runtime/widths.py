"""Measuring how wide a job's integers are, which decides the launch that may run it."""

from __future__ import annotations

import ctypes
from ctypes import Structure, c_int64, c_void_p
from dataclasses import dataclass

from lowgemm.cpu.abi import TASKS, Buffer, JobRef, Kind, Launch, Tasks
from lowgemm.cpu.codegen import Address, Function, Ref, Routine, Value
from lowgemm.cpu.operands import scan
from lowgemm.cpu.runtime import pool, sharing, workers
from lowgemm.cpu.runtime.describe import RequestRef, extent
from lowgemm.model.formats import I64
from lowgemm.model.geometry import Slot

MOST_BYTES = 1 << 29  # more 8-bit values are not scanned: they may be on disk, and gain little
_BYTES_PER_THREAD = 256 << 10  # about 3 us
_BYTES_PER_TASK = 256 << 10  # at most
_GLANCE = 2048  # elements that the caller scans alone first, as they often settle the matter


class Scanning(Structure):
    """The scan of one buffer. Its distinct elements are taken as runs that are evenly spaced."""

    _fields_ = (
        *TASKS,
        ("scanner", c_void_p),
        ("buffer", c_void_p),
        ("inner", c_int64),  # a bit for each axis that runs follow
        ("count", c_int64),  # of a run's elements, and the bytes between them
        ("stride", c_int64),
        ("total", c_int64),
        ("per_task", c_int64),  # elements
        ("bits", c_int64),  # the two parts of the width so far
        ("flags", c_int64),
    )


def _distinct(buffer: Ref, axis: Value) -> tuple[Value, Value]:
    size, step = extent(buffer, axis)
    return step.eq(0).select(size.min(1), size), step


@dataclass(frozen=True)
class ScanPart(workers.RunsTask):
    def emit(self, f: Function, work: Address, task: Value, thread: Value, is_first: Value) -> None:
        job = Ref(f, work, Scanning)
        # One thread goes backwards, which leaves in its cache what the kernel reads first.
        task = job.threads.eq(1).select(job.tasks - 1 - task, task)
        buffer, done = Ref(f, job.buffer, Buffer), f.variable(task * job.per_task)
        stop, width = (done + job.per_task).min(job.total), f.variable(0)
        with f.when((job.flags & scan.SETTLED).ne(0)):
            f.ret()
        with f.when(job.poll.ne(0)):
            f.call_address(job.poll, I64, work, 0)
        with f.repeat() as leave_if:
            leave_if((done >= stop) | (width & scan.SETTLED).ne(0))
            first, skipped = f.variable(buffer.data), f.variable(done)
            with f.when(done >= job.count):
                skipped.set(done % job.count)
                rest = f.variable(done // job.count)
                with f.loop(0, buffer.ndim) as axis, f.when((job.inner >> axis & 1).eq(0)):
                    size, step = _distinct(buffer, axis)
                    first.set(first + rest % size * step)
                    rest.set(rest // size)
            count = (job.count - skipped).min(stop - done)
            run = {"first": first + skipped * job.stride, "count": count, "stride": job.stride}
            width.set(scan.wider(width, f.run_at(job.scanner, scan.Scan, **run)))
            done.set(done + count)
        f.atomic("max", job.field("bits").address, width & scan.BITS)
        f.atomic("or", job.field("flags").address, width & ~scan.BITS)


@dataclass(frozen=True)
class MeasureWidths(Routine):
    """Returns them as `Launch.widths` has them, for the slots that the job's launch measures."""

    scan_part: ScanPart
    share: sharing.Share

    returns = I64

    def imports(self) -> dict[str, int]:
        return pool.imports()

    def emit(self, f: Function, job: JobRef, request: RequestRef) -> None:
        launch, widths, width = Ref(f, job.launch, Launch), f.variable(0), f.variable(0)
        with f.loop(0, job.slots) as slot, f.when((launch.measured >> slot & 1).ne(0)):
            buffer = request.buffers[slot]
            with f.when(slot.ne(Slot.B) | request.key.mirrored.eq(0)):  # else it is as for A
                width.set(buffer.width)
                with f.when(buffer.kind.eq(Kind.ARRAY)):
                    width.set(self._scan(f, job, launch.scanners[slot], buffer))
            widths.set(widths | width << slot * 8)
        f.ret(widths)

    def _scan(self, f: Function, whole: Ref, scanner: Value, buffer: Ref) -> Value:
        job, launch = Ref.on_stack(f, Scanning), Ref(f, whole.launch, Launch)
        f.store(job.address, f.load(whole.address, I64, ctypes.sizeof(Tasks) // 8))
        _find_runs(f, job, buffer)
        job.scanner, job.run_task, job.team = scanner, f.address_of(self.scan_part), launch.team
        job.flags = job.bits = f.constant(0)
        nbytes = job.total * buffer.itemsize
        worth = nbytes // _BYTES_PER_THREAD

        def divide() -> None:
            job.tasks = nbytes.ceil_div(_BYTES_PER_TASK).round_up(job.threads)
            job.per_task = job.total.ceil_div(job.tasks)

        with f.when((buffer.itemsize > 1) | (nbytes <= MOST_BYTES)):
            job.tasks = job.threads = f.constant(1)
            job.bits = buffer.itemsize.eq(1).select(1, scan.LEAST_BITS)
            job.per_task = (worth > 0).select(_GLANCE, job.total)
            f.run_at(job.run_task, ScanPart, work=job, task=0, thread=0, is_first=1)
            with f.when((worth > 0) & (job.flags & scan.SETTLED).eq(0)):
                job.threads = sharing.threads_for(f, launch, worth)
                sharing.run(f, job, self.share, divide)
        whole.cancelled, whole.polled = job.cancelled, job.polled
        width: Value = job.bits | (job.flags & scan.NEGATIVE)
        return width


def _find_runs(f: Function, job: Ref, buffer: Ref) -> None:
    """They follow the axis with the shortest stride, and each that carries on where they end."""
    job.buffer, job.stride = buffer.address, buffer.itemsize
    job.total = job.count = f.constant(1)
    found = f.variable(0)
    with f.loop(0, buffer.ndim) as axis:
        size, step = _distinct(buffer, axis)
        job.total *= size
        with f.when((size > 1) & (found.eq(0) | (abs(step) < abs(job.stride)))):
            job.stride = step
            found.set(1)
    job.inner = f.constant(0)
    with f.repeat() as leave_if:
        earlier = job.count
        with f.loop(0, buffer.ndim) as axis:
            size, step = _distinct(buffer, axis)
            with f.when((size > 1) & step.eq(job.stride * job.count)):
                job.inner, job.count = job.inner | f.constant(1) << axis, job.count * size
        leave_if(job.count.eq(earlier))
