"""Compiling the launch for a planned call, and storing it where the native entry will look."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from dataclasses import replace
from typing import Any

from lowgemm.cpu import isa
from lowgemm.cpu.abi import Finding, Kind, Launch, Pass
from lowgemm.cpu.binding import entry, tensors
from lowgemm.cpu.checking import CheckPass
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.schedule import Schedule
from lowgemm.cpu.operands import scan
from lowgemm.cpu.operands.packed import code_of
from lowgemm.cpu.runtime import describe, pool
from lowgemm.model import formats
from lowgemm.model.backend import Planned
from lowgemm.model.call import Call, Context
from lowgemm.model.geometry import Geometry, Slot
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.problem import Problem, size_class

# About 3 us. Handing work to a spinning worker and collecting it takes 0.5 us, and giving up the
# GIL is only worth it from about there too.
_CYCLES_PER_THREAD = 12_000
_LONGEST_CHAIN = 32


class Compiled(bytearray):
    """A `Launch`, in the form that the entry reads. It keeps alive all that it points to."""

    def __init__(self, planned: Planned, context: Context, max_depth: int, check: CheckPass | None):
        super().__init__(ctypes.sizeof(Launch))
        self.kernel, problem, launch = planned.kernel, planned.problem, self.fields()
        self.finding, self.chain, checks = Finding(), 1, []
        launch.max_depth = launch.safe_depth = max_depth
        if check:
            launch.finding, launch.margins = ctypes.addressof(self.finding), check.estimate.margins
            if check.estimate.problem.stores:
                self.kernel, problem = check.kernel, check.estimate.problem
            else:
                checks = passes_of(check.kernel, check.estimate.problem.rounded())
                launch.safe_depth = planned.safe_depth
        assert isinstance(self.kernel, CpuKernel)
        self.passes = checks + passes_of(self.kernel, problem.rounded())
        for number, each in enumerate(self.passes, 0 if checks else 1):
            launch.passes[number] = ctypes.addressof(each)
        launch.scratch_bytes = max(each.scratch.nbytes for each in self.passes)
        launch.products_per_thread = products_per_thread(self.kernel, problem)
        launch.max_threads = min(context.max_threads or sys.maxsize, pool.MAX_THREADS)
        launch.team = context.team
        for slot, values in planned.measured.items():
            launch.measured |= 1 << slot
            launch.widths |= scan.width_of(values) << 8 * slot
            if _kind(planned.call[slot]) is Kind.ARRAY:
                scanner = scan.Scan(isa.best().target, formats.of(planned.call[slot]))
                launch.scanners[slot] = compiler.address(scanner)
        if problem.stores:  # the formats and the converters live as long as the process
            launch.result_type = id(problem.out.format.dtype)
            launch.to_tensor = context.for_torch and id(tensors.converter(problem.out.format))

    def fields(self) -> Launch:
        return Launch.from_buffer(self)

    def stopped_at(self) -> int | None:
        """If a check has stopped a call: the sum that did not fit, or 0 if it only had a doubt."""
        total = int.from_bytes(self.finding.total, sys.byteorder, signed=True)
        return total if self.finding.stopped else None

    def remember(self, context: Context, key: Any) -> None:
        """Put it ahead of the launches for other widths."""
        earlier = context.launches.get(key)
        if earlier and self.fields().measured and earlier.chain < _LONGEST_CHAIN:
            self.next, self.chain = earlier, earlier.chain + 1
            self.fields().next = ctypes.addressof(earlier.fields())
        context.remember(key, self)


def bare(passes: list[Pass], products_per_thread: float) -> Launch:
    """For a program, which has made its own checks. It keeps the passes alive."""
    launch = Launch(safe_depth=sys.maxsize, products_per_thread=products_per_thread)
    launch.scratch_bytes, launch.kept = max(each.scratch.nbytes for each in passes), passes
    for number, each in enumerate(passes, 1):
        launch.passes[number] = ctypes.addressof(each)
    return launch


@functools.lru_cache(maxsize=256)
def passes_of(kernel: CpuKernel, rounded: Problem) -> list[Pass]:
    problem, transposed = kernel.oriented(rounded)
    schedule = kernel.for_sums(problem).schedule(problem)

    def compiled(schedule: Schedule) -> Pass:
        fields = {name: x for name, x in vars(schedule).items() if name != "mirror"}
        return Pass(**fields | {"driver": compiler.address(schedule.driver)}, transposed=transposed)

    mirroring = [replace(schedule, driver=schedule.mirror)] if schedule.mirror else []
    return [*map(compiled, [schedule, *mirroring])]


def products_per_thread(kernel: CpuKernel, problem: Problem) -> float:
    """The least work that pays for a thread."""
    rounded = problem.rounded()
    return rounded.products / kernel.shared_cycles(rounded) * _CYCLES_PER_THREAD


def _kind(array: Any) -> Kind:
    if isinstance(array, PackedMatrix):
        return Kind.PACKED
    return Kind.NUMBER if isinstance(array, int) else Kind.ARRAY


def is_mirrored(call: Call, geometry: Geometry) -> bool:
    """Whether b is a's transpose, with the same zero point."""
    a, b, *_ = geometry.slots
    interfaces = [getattr(x, "__array_interface__", None) for x in call[:2]]
    if not (a and b and interfaces[0] and interfaces[1] and geometry.m == geometry.n):
        return False
    are_numbers = _kind(call.a_zero) is _kind(call.b_zero) is Kind.NUMBER
    same_zero = are_numbers and call.a_zero == call.b_zero
    same_memory = interfaces[0]["data"][0] == interfaces[1]["data"][0]
    return bool(same_zero and same_memory and a == b._replace(down=b.across, across=b.down))


def key_of(planned: Planned, context: Context) -> Any:
    """What the entry will make of this call."""
    call, geometry, problem = planned[:3]
    key = describe.Key(has_rows=call.a.ndim > 1, has_columns=call.b.ndim > 1)
    key.mirrored, key.for_torch = is_mirrored(call, geometry), context.for_torch
    key.stage = call.output._native[0] if call.output else 0
    key.classes[:] = [*map(size_class, (problem.m, problem.n, 0, problem.batch))]
    key.classes[2] = describe.depth_class(problem.k)
    for slot in range(len(geometry.slots)):
        if layout := geometry.layout(slot):
            kind = _kind(call[slot]) if slot < Slot.PARAMETERS else Kind.ARRAY
            key.forms[slot] = describe.form(kind, layout.down, layout.across)
            code = code_of(layout.format, problem.stored if slot == Slot.B else None)
            key.codes[slot] = code * (slot != Slot.OUT or call.out is not None)
    options = call[-len(entry.OPTIONS) :]
    is_usual = all(map(operator.is_, options, entry.DEFAULTS))
    return bytes(key) if is_usual else (bytes(key), *options)
