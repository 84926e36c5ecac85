"""Choosing a kernel for a checked call, and running a built-in one with wrapping arithmetic."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from lowgemm.api import overflow
from lowgemm.api.call import Call
from lowgemm.cpu import launch
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.runtime import entry
from lowgemm.model.kernel import Kernel
from lowgemm.model.problem import Array, Problem
from lowgemm.selection import registry, rule
from lowgemm.selection.rule import Candidate, Select

_MAX_REMEMBERED = 4096  # kinds of call, at under 1 KB each


class Context(NamedTuple):
    """Where a caller's launches are remembered, and the scratch that it supplies."""

    launches: dict[Any, Any]
    workspace: Any = None  # flat bytes, where the operands are
    max_threads: int | None = None


class Choice(NamedTuple):
    call: Call  # as the entry is to get it
    description: launch.Description
    candidates: tuple[Candidate, ...]

    @property
    def kernel(self) -> Kernel:
        return rule.choose(self.candidates, self.description.problem)

    def safe_depth(self) -> int:
        """The K up to which no call of this kind can overflow."""
        call, ranges = self.call, self.description.ranges
        if call.is_float or call.overflow == "wrap":
            return sys.maxsize
        return overflow.safe_depth(ranges, overflow.checked_type(call)) if ranges else -1


def consider(call: Call) -> Choice:
    """The problem of a checked call, and each kernel's standing for it."""
    if call.out is not None and not call.out.dtype.isnative:
        call = call._replace(out=call.out.astype(call.result_type))
    huge = {name: low_bits(x) for name, x in call._asdict().items() if _is_huge(x)}
    call = call._replace(**huge)
    description = launch.describe(call, call.result_type, call.output and call.output.kind)
    if huge:
        description = description._replace(ranges=None)
    candidates = registry.candidates(description.problem, call.kernel)
    if description.problem.packed and not rule.best(candidates):
        return consider(call._replace(b=np.asarray(call.b)))
    return Choice(call, description, candidates)


def _is_huge(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.hasobject


def low_bits(values: Array) -> Array:
    """An array of Python ints, modulo 2**64. Any other array is returned as it is."""
    return np.asarray(values % 2**64, object).astype(np.uint64) if _is_huge(values) else values


def limited(context: Context, kernel: Kernel, problem: Problem, choice: registry.Choice) -> Context:
    """With no more threads than the choice's workspace limit has room for."""
    if not isinstance(choice, Select) or choice.workspace_limit is None:
        return context
    room = max(choice.workspace_limit // max(kernel.workspace(problem), 1), 1)
    return context._replace(max_threads=min(room, context.max_threads or room))


def planned_threads(kernel: Kernel, problem: Problem, context: Context) -> int:
    threads = launch.threads_for(kernel, problem) if isinstance(kernel, CpuKernel) else 1
    return min(threads, context.max_threads or threads)


def check_workspace(workspace: Array | None, needed: int) -> None:
    if workspace is not None and workspace.nbytes < needed:
        raise ValueError(f"workspace has {workspace.nbytes} bytes, but this call needs {needed}")


def remember(context: Context, key: Any, launch: Any) -> None:
    if len(context.launches) >= _MAX_REMEMBERED:
        context.launches.clear()
    context.launches[key] = launch


def run(choice: Choice, context: Context) -> Any:
    """The result in two's complement, which is exact wherever it fits."""
    call, (key, problem, _), kernel = choice.call, choice.description, choice.kernel
    assert isinstance(kernel, CpuKernel)
    context = limited(context, kernel, problem, call.kernel)
    if problem.k > kernel.max_depth(problem):
        return _in_slices(
            call._replace(kernel=kernel), kernel.max_depth(problem), context._replace(launches={})
        )
    check_workspace(
        context.workspace, kernel.workspace(problem) if context.workspace is not None else 0
    )

    depth = min(choice.safe_depth(), kernel.max_depth(problem))
    compiled = launch.compile_launch(kernel, problem, context.max_threads or sys.maxsize, depth)
    if depth >= 0 and registry.holds_for_size_class(call.kernel):
        remember(context, key, compiled)
    result = entry.enter(compiled, context.workspace, *call)
    if result is None:  # `out` overlaps an input, or itself
        return run(
            consider(call._replace(out=call.out.copy(), kernel=kernel)),
            context._replace(launches={}),
        )
    return result


def _in_slices(call: Call, depth: int, context: Context) -> Any:
    """Sum K in slices that the kernel's accumulators can hold."""
    a, b, total = call.a, np.asarray(call.b), np.zeros(call.shape, call.result_type)
    if call.accumulate:
        total[...] = call.out
    summing = call._replace(out=total, accumulate=True, overflow="wrap")
    for start in range(0, a.shape[-1], depth):
        part = slice(start, start + depth)
        operands = {"a": a[..., part], "b": b[part] if b.ndim == 1 else b[..., part, :]}
        # A slice's values are never wider than the whole's, so the kernel can take it.
        run(consider(summing._replace(**operands, bias=None if start else call.bias)), context)
    return total[()]
