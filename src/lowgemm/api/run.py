"""Choosing a kernel for a checked call, and running a built-in one."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lowgemm.api import checking, overflow
from lowgemm.api.call import Call
from lowgemm.cpu import launch
from lowgemm.cpu.isa import wide
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.runtime import entry, progress
from lowgemm.model.estimates import Estimates
from lowgemm.model.kernel import Kernel
from lowgemm.model.numbers import Range
from lowgemm.model.problem import Array, Problem
from lowgemm.selection import registry, rule
from lowgemm.selection.rule import BUILT_IN, Candidate, Select

_MAX_REMEMBERED = 4096  # kinds of call, at under 1 KB each
_SLICE_BYTES = 256 << 20
_DRAFT_BYTES = 16 << 20
_DRAFT_CYCLES = 1_000_000  # several times what Python's part of such a call takes
_INT64 = np.dtype(np.int64)


class Context(NamedTuple):
    """The entry's first arguments: where a caller's launches are kept, and what it may use."""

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
    choice = choice.otherwise if isinstance(choice, registry.Preferred) else choice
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


def can_check(choice: Choice) -> bool:
    """Whether `run` can raise for overflow. If not, the caller has to form the true sums."""
    (_, problem, ranges), kernel = choice.description, choice.kernel
    if not isinstance(kernel, CpuKernel):
        return False
    if problem.k <= choice.safe_depth() or 0 in choice.call.shape:
        return True
    # Slices need a temporary anyway, and one of int64 makes the check free.
    in_slices = problem.k > min(_streaming_depth(problem), wide.DEEPEST)
    if ranges is None or (in_slices and problem.k <= overflow.safe_depth(ranges, _INT64)):
        return False
    return problem.k <= kernel.max_depth(problem)


def run(choice: Choice, context: Context) -> Any:
    """Run a built-in kernel, for a choice that it `can_check`."""
    call, (key, problem, ranges), kernel = choice.call, choice.description, choice.kernel
    assert isinstance(kernel, CpuKernel)
    context = limited(context, kernel, problem, call.kernel)
    deepest, safe_depth = kernel.max_depth(problem), choice.safe_depth()
    is_safe = problem.k <= safe_depth or 0 in call.shape
    if is_safe:
        deepest = min(deepest, _streaming_depth(problem))
    if problem.k > deepest:
        return _in_slices(call, kernel, problem, deepest, context._replace(launches={}))
    check_workspace(
        context.workspace, kernel.workspace(problem) if context.workspace is not None else 0
    )

    threads, depth = context.max_threads or sys.maxsize, min(deepest, safe_depth)
    plain = launch.compile_launch(kernel, problem, threads, depth if is_safe else deepest)
    launches: Iterable[launch.Compiled] = [plain]
    if not is_safe:
        assert ranges
        estimates = Estimates(problem, ranges, overflow.checked_type(call))
        may_store = call.out is None or _pays_for_a_draft(call, kernel, problem)
        checks = checking.choose(estimates, kernel, call.kernel, may_store)
        if checks and checks[0].estimate.problem.stores and call.out is not None:
            return run(consider(call._replace(out=None, dtype=call.result_type)), context)
        if not checks:
            unpacked = consider(call._replace(b=np.asarray(call.b)))
            return run(unpacked, context._replace(launches={}))
        launches = (launch.with_check(plain, x.kernel, x.estimate, safe_depth) for x in checks)
    for compiled in launches:
        result = entry.enter(compiled, *context[1:], *call)
        if (found := compiled.stopped_at()) is None:
            break
        assert ranges
        overflow.check(Range(found, found), call, ranges.sums(problem.k))
    if registry.holds_for_size_class(call.kernel) and (depth >= 0 or not is_safe):
        remember(context, key, compiled)
    if result is None:  # `out` overlaps an input, or itself
        return run(
            consider(call._replace(out=call.out.copy(), kernel=kernel)),
            context._replace(launches={}),
        )
    return result


def _pays_for_a_draft(call: Call, kernel: Kernel, problem: Problem) -> bool:
    """Whether to check and store in one pass, into a new array that is then copied to `out`."""
    reads_out = call.accumulate or getattr(call.output, "beta", 0)
    long = kernel.cost(problem) > _DRAFT_CYCLES + call.out.nbytes
    return bool(long and call.out.nbytes <= _DRAFT_BYTES and not (reads_out or call.in_bfloat16))


def _streaming_depth(problem: Problem) -> int:
    """Very deep operands go in slices of K that stay in memory while all tasks read them."""
    rounded, itemsize = problem.rounded(), problem.sum_type.itemsize
    small = rounded.batch * rounded.m * rounded.n * itemsize <= _SLICE_BYTES // 4
    if problem.stage or problem.packed or problem.out.dtype.itemsize != itemsize or not small:
        return sys.maxsize
    bytes_per_k = rounded.m * problem.a.dtype.itemsize + rounded.n * problem.b.dtype.itemsize
    return max(_SLICE_BYTES // max(bytes_per_k, 1), 1 << 15)


def _in_slices(call: Call, kernel: Kernel, problem: Problem, depth: int, context: Context) -> Any:
    a, b, total = call.a, np.asarray(call.b), np.zeros(call.shape, call.result_type)
    if call.accumulate:
        total[...] = call.out
    # A triangle is mirrored over what `out` held, so symmetric slices are added up here.
    pinned = registry.Preferred(kernel, BUILT_IN)
    summing = call._replace(
        kernel=pinned,
        out=None if problem.symmetric else total,
        accumulate=not problem.symmetric,
        dtype=total.dtype,
        overflow="wrap",
    )
    for start in range(0, a.shape[-1], depth):
        part = slice(start, start + depth)
        operands = {"a": a[..., part], "b": b[part] if b.ndim == 1 else b[..., part, :]}
        result = run(
            consider(summing._replace(**operands, bias=None if start else call.bias)), context
        )
        if problem.symmetric:
            total += result
        progress.reach(total.size * min(start + depth, a.shape[-1]))
    return total[()]
