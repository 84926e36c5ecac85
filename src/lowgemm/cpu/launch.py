"""Python's side of the native entry: reading a call's problem, and compiling its launch."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from lowgemm.cpu import catalog, isa
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.kernels.abi import SLOTS, Finding, Launch, Slot
from lowgemm.cpu.kernels.driver import Schedule
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.scan import Scan, range_of_width
from lowgemm.cpu.runtime import entry, pool, widths
from lowgemm.cpu.runtime.describe import Key
from lowgemm.model.estimates import Estimate
from lowgemm.model.numbers import Range, Ranges, factor_type
from lowgemm.model.problem import DType, Layout, Problem, StageKind, Step

# About 3 us. Handing work to a spinning worker and collecting it takes 0.5 us, and giving up the
# GIL is only worth it from about there too.
_CYCLES_PER_THREAD = 12_000


class Compiled(bytes):
    """A `Launch`, in the form that the entry reads, with what it was made from."""

    kernel: CpuKernel
    # These three are kept alive for the pointers to them.
    result_type: DType | None
    check: Launch | None = None
    finding: Finding | None = None

    def stopped_at(self) -> int | None:
        """If a check has stopped a call: the sum that did not fit, or 0 if it only had a doubt."""
        if not (self.finding and self.finding.stopped):
            return None
        return int.from_bytes(self.finding.total, sys.byteorder, signed=True)


class Description(NamedTuple):
    key: Any  # under which the entry looks for a launch
    problem: Problem
    ranges: Ranges | None  # of integers; they hold for every call with this key


def describe(
    arguments: tuple[Any, ...], result_type: DType, stage: StageKind | None
) -> Description:
    """The arguments must be valid, and in the entry's order."""
    for array in arguments[: Slot.STAGE]:
        dtype = getattr(array, "dtype", None)
        if (
            dtype is not None
            and widths.lacks_scanner(dtype)
            and (dtype.itemsize > 1 or catalog.gains_from_narrow_bytes())
        ):
            widths.set_scanner(dtype, compiler.address(Scan(isa.best().target, dtype)))
    key, m, n, k, batch = entry.enter(None, None, 1, *arguments)
    fields = Key.from_buffer_copy(key if isinstance(key, bytes) else key[0])
    a, b, out, a_zero, b_zero, bias, *parameters = map(fields.layout, range(SLOTS))
    assert a
    assert b
    packed, accumulate = bool(fields.form & 4), bool(arguments[-2])

    def values(slot: Slot) -> Range:
        layout, width = fields.layout(slot), fields.widths[slot]
        if layout is None or (slot == Slot.OUT and not accumulate):
            return Range(0, 0)
        return range_of_width(width) if width else Range.of_type(layout.dtype)

    ranges, factors = None, (a.dtype, b.dtype)
    if a.dtype.kind != "f":
        ranges = Ranges(*(values(Slot[name.upper()]) for name in Ranges._fields))
        kept = 4 if stage else result_type.itemsize
        factors = (
            factor_type(a.dtype, ranges.a, kept, prefer_unsigned=True),
            factor_type(b.dtype, ranges.b, 8 if packed else kept),
        )
    out = out or Layout(result_type, *fields.steps_of(Slot.OUT))
    stage_parameters = tuple(filter(None, parameters))
    arrays = (a, b, out, factors, a_zero, b_zero, bias)
    problem = Problem(m, n, k, batch, *arrays, stage, stage_parameters, packed, accumulate)
    if ranges:
        a_span, b_span = (x if Range(-64, 63).holds(x) else None for x in ranges[:2])
        problem = replace(problem, spans=(a_span, b_span))
    if not problem.stores:
        problem = replace(problem, out=Layout(result_type, Step.UNIT, Step.UNIT))
    uniform = not any(x and (x.down or x.across) for x in (bias, *stage_parameters))
    overwrites = not accumulate and not (stage and stage.variant == "with_beta")
    if fields.form & 16 and uniform and overwrites and problem.stores:
        problem = replace(problem, symmetric=True)
    return Description(key, problem, ranges)


def threads_for(kernel: CpuKernel, problem: Problem) -> int:
    """How many threads the entry would give the problem now."""
    rounded = problem.rounded()
    worth = (
        _products(problem) / _products(rounded) * kernel.shared_cycles(rounded) / _CYCLES_PER_THREAD
    )
    return max(1, min(int(worth), pool.get_limit()))


def _products(problem: Problem) -> int:
    return math.prod(max(size, 1) for size in (problem.m, problem.n, problem.k, problem.batch))


@functools.lru_cache(maxsize=256)
def _for_size_class(kernel: CpuKernel, rounded: Problem) -> Launch:
    problem, transposed = kernel.oriented(rounded)
    launch = assemble(
        kernel.for_sums(problem).schedule(problem),
        _products(rounded) / kernel.shared_cycles(rounded),
    )
    launch.transposed = transposed
    return launch


def assemble(schedule: Schedule, products_per_cycle: float) -> Launch:
    blocking = vars(schedule).copy()
    for name in ("driver", "second_driver"):
        blocking[name] = blocking[name] and compiler.address(blocking[name])
    return Launch(products_per_thread=products_per_cycle * _CYCLES_PER_THREAD, **blocking)


def seal(template: Launch, result_type: DType | None, max_threads: int, max_depth: int) -> Compiled:
    launch = Launch.from_buffer_copy(template)
    launch.result_type = None if result_type is None else id(result_type)
    launch.max_threads, launch.max_depth = min(max_threads, pool.MAX_THREADS), max_depth
    launch.safe_depth = launch.safe_depth if launch.check else max_depth
    compiled = Compiled(launch)
    compiled.result_type = result_type
    return compiled


def compile_launch(
    kernel: CpuKernel, problem: Problem, max_threads: int, max_depth: int
) -> Compiled:
    result_type = problem.out.dtype if problem.stores else None
    compiled = seal(_for_size_class(kernel, problem.rounded()), result_type, max_threads, max_depth)
    compiled.kernel = kernel
    return compiled


def with_check(plain: Compiled, kernel: CpuKernel, estimate: Estimate, safe_depth: int) -> Compiled:
    """A launch that checks beyond `safe_depth`, or at any depth if the check stores the result."""
    launch, finding = Launch.from_buffer_copy(plain), Finding()
    check = Launch.from_buffer_copy(_for_size_class(kernel, estimate.problem.rounded()))
    check.max_threads, check.margins = launch.max_threads, estimate.margins
    check.finding = ctypes.addressof(finding)
    launch.check, launch.safe_depth = ctypes.addressof(check), safe_depth
    stores = estimate.problem.stores
    compiled = seal(
        check if stores else launch, plain.result_type, check.max_threads, launch.max_depth
    )
    compiled.kernel = kernel if stores else plain.kernel
    compiled.check, compiled.finding = check, finding
    return compiled
