"""Python's side of the native entry: reading a call's problem, and compiling its launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from lowgemm.cpu.kernels.abi import SLOTS, Guard, Launch, Slot, layouts_by_slot
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.scan import Scan
from lowgemm.cpu.runtime import compiler, entry, pool
from lowgemm.cpu.runtime.describe import Key
from lowgemm.model.numbers import Range
from lowgemm.model.problem import DType, Layout, Problem, StageKind, Step

# About 3 us. Handing work to a spinning worker and collecting it takes 0.5 us, and giving up the
# GIL is only worth it from about there too.
_CYCLES_PER_THREAD = 12_000


class Compiled(bytes):
    """A `Launch`, in the form that the entry reads, with what it was made from."""

    kernel: CpuKernel
    result_type: DType  # kept alive for the pointer to it


def describe(arguments: tuple[Any, ...], result_type: DType, stage: StageKind | None) -> tuple[Any, Problem]:
    """The key under which the entry looks for these valid arguments, and their problem."""
    key, m, n, k, batch = entry.enter(None, None, *arguments)
    fields = Key.from_buffer_copy(key if isinstance(key, bytes) else key[0])
    a, b, out, a_zero, b_zero, bias, *parameters = map(fields.layout, range(SLOTS))
    assert a and b
    down, across = (Step(step) for step in divmod(fields.steps[Slot.OUT], 4))
    return key, Problem(
        *(m, n, k, batch, a, b, out or Layout(result_type, down, across), (a.dtype, b.dtype)),
        *(a_zero, b_zero, bias, stage, tuple(x for x in parameters if x)),
        packed=bool(fields.form & 4),
        accumulate=bool(arguments[-2]),
    )


def threads_for(kernel: CpuKernel, problem: Problem) -> int:
    """How many threads the entry would give the problem now."""
    worth = _products(problem) / _products_per_thread(kernel, problem.rounded())
    return max(1, min(int(worth), pool.get_limit()))


def _products(problem: Problem) -> int:
    return math.prod(max(size, 1) for size in (problem.m, problem.n, problem.k, problem.batch))


def _products_per_thread(kernel: CpuKernel, rounded: Problem) -> float:
    return _products(rounded) / kernel.cost(rounded) * _CYCLES_PER_THREAD


@functools.lru_cache(maxsize=256)
def _unguarded(kernel: CpuKernel, rounded: Problem) -> Launch:
    problem, transposed = kernel.oriented(rounded)
    blocking = vars(kernel.schedule(problem)).copy()
    return Launch(
        driver=compiler.address(blocking.pop("driver")),
        transposed=transposed,
        products_per_thread=_products_per_thread(kernel, rounded),
        **blocking,
    )


def compile_launch(
    kernel: CpuKernel,
    problem: Problem,
    max_threads: int,
    max_depth: int = 0,
    guards: Mapping[Slot, Range] | None = None,
) -> Compiled:
    """`max_depth` and `guards` say which calls of the same kind the launch may run unasked."""
    launch = Launch.from_buffer_copy(_unguarded(kernel, problem.rounded()))
    launch.result_type, launch.max_threads = id(problem.out.dtype), max_threads
    launch.max_depth = max_depth
    for slot, allowed in (guards or {}).items():
        layout = layouts_by_slot(problem)[slot]
        assert layout
        possible = Range.of_type(layout.dtype)
        if not allowed.holds(possible):
            scan = compiler.address(Scan(kernel.target, layout.dtype))
            bounds = max(allowed.low, possible.low), min(allowed.high, possible.high)
            launch.guards[slot], launch.guarded = Guard(scan, *bounds), True
    compiled = Compiled(launch)
    compiled.kernel, compiled.result_type = kernel, problem.out.dtype
    return compiled
