"""From a checked call to its problem and kernel. Nothing is compiled or run."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowgemm.dispatch import registry
from lowgemm.model.backend import Backend, Planned
from lowgemm.model.call import Call, Context
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.geometry import Geometry, Slot
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range, Ranges
from lowgemm.model.windows import Windows
from lowgemm.selection import rule
from lowgemm.selection.rule import Candidate, Select


def is_huge(values: Any) -> bool:
    """Whether it is an array of Python ints, for numbers that pass 64 bits."""
    return isinstance(values, np.ndarray) and values.dtype.hasobject


def low_bits(values: Any) -> Any:
    return np.asarray(values % 2**64, object).astype(np.uint64) if is_huge(values) else values


def plan(backend: Backend, call: Call) -> tuple[Planned, tuple[Candidate, ...]]:
    """Huge numbers are cut to their low bits, and b is unpacked if no kernel can read it."""
    call = Call(*map(low_bits, call))
    geometry, ranges = Geometry.of(call.by_slot()), None
    problem, measured = backend.describe(call, geometry)

    def values(slot: Slot) -> Range:
        layout = problem.layouts[slot]
        if layout is None or (slot == Slot.OUT and not call.accumulate):
            return Range(0, 0)
        return measured.get(slot) or Range.of_format(layout.format)

    if call.source == STRIDED and not call.is_float:
        ranges = Ranges(*map(values, list(Slot)[: Slot.PARAMETERS]))
        if isinstance(call.a, Windows):  # whose padding holds the zero point
            ranges = ranges._replace(a=ranges.a.hull(ranges.a_zero))
        problem = problem.with_ranges(ranges)
    candidates = registry.candidates(backend, problem, call.kernel)
    if problem.packed and call.source == STRIDED and not rule.best(candidates):
        return plan(backend, call._replace(b=call.b.plain()))
    rivals = tuple(x.kernel for x in candidates if not x.reason and is_built_in(x.kernel))
    kernel = rule.choose(candidates, problem)
    return Planned(call, geometry, problem, measured, ranges, kernel, rivals), candidates


def is_built_in(kernel: Kernel) -> bool:
    return Attribute.BUILT_IN in kernel.attributes


def limited(context: Context, kernel: Kernel, problem: Problem, choice: registry.Choice) -> Context:
    """With no more threads than the choice's workspace limit has room for."""
    choice = choice.otherwise if isinstance(choice, registry.Preferred) else choice
    if not isinstance(choice, Select) or choice.workspace_limit is None:
        return context
    room = max(choice.workspace_limit // max(kernel.workspace(problem), 1), 1)
    return context._replace(max_threads=min(room, context.max_threads or room))


def workspace_bytes(backend: Backend, kernel: Kernel, problem: Problem, context: Context) -> int:
    """For all the threads that the problem would get now."""
    threads = backend.threads(kernel, problem)
    return min(threads, context.max_threads or threads) * kernel.workspace(problem)
