"""The path of a call that the native entry has not seen, or cannot vouch for."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from lowgemm.api import overflow
from lowgemm.api.call import Call
from lowgemm.cpu import launch
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.runtime import entry, pool
from lowgemm.model.kernel import Kernel
from lowgemm.model.numbers import Range
from lowgemm.model.problem import Array, Problem
from lowgemm.selection import registry, rule
from lowgemm.selection.rule import Candidate, Select

_MAX_REMEMBERED = 4096  # kinds of call, at under 1 KB each
_INT64 = np.dtype(np.int64)


class Context(NamedTuple):
    """Where a caller's launches are remembered, and the scratch that it supplies."""

    launches: dict[Any, launch.Compiled] | None = None
    workspace: Array | None = None
    workspace_limit: int | None = None


class Choice(NamedTuple):
    call: Call  # as it is to run
    key: Any
    problem: Problem
    candidates: tuple[Candidate, ...]


def multiply(given: Call, context: Context) -> Any:
    call = given.converted()
    result = entry.enter(context.launches or {}, context.workspace, *call)
    if result is None:
        result = _compute(call.checked(), context)
    if given.out is not None:
        return given.out
    torch = sys.modules.get("torch")
    if torch and (isinstance(given.a, torch.Tensor) or isinstance(given.b, torch.Tensor)):
        return torch.from_numpy(np.asarray(result))
    return result


def consider(call: Call) -> Choice:
    """The problem of a checked call, and each kernel's standing for it."""
    if call.out is not None and not call.out.dtype.isnative:
        call = call._replace(out=call.out.astype(call.result_type))
    parameters = {name: _wrapped(getattr(call, name)) for name in ("a_zero", "b_zero", "bias")}
    call = call._replace(**parameters)
    key, problem = launch.describe(call, call.result_type, call.output and call.output.kind)
    candidates = registry.candidates(problem, call.kernel)
    if problem.packed and not rule.best(candidates):
        return consider(call._replace(b=np.asarray(call.b)))._replace(key=None)
    return Choice(call, key, problem, candidates)


def max_threads(kernel: Kernel, problem: Problem, limit: int | None) -> int:
    return pool.MAX_THREADS if limit is None else limit // max(kernel.workspace(problem), 1)


def workspace_limit(choice: registry.Choice) -> int | None:
    return choice.workspace_limit if isinstance(choice, Select) else None


def _compute(call: Call, context: Context) -> Any:
    if math.prod(call.shape) * call.result_type.itemsize > sys.maxsize:
        raise MemoryError(f"a result of shape {call.shape} is larger than any address space")
    empty = 0 in call.shape
    if call.overflow == "wrap" or empty or overflow.surely_fits(call, overflow.checked_type(call)):
        return _wrapping(call, context)
    total = _true_sum(call, context._replace(launches=None))
    overflow.check(Range.of_values(total), call)
    return _finish(call, _wrapped(total))


def _wrapping(call: Call, context: Context) -> Any:
    """The result in two's complement: exact wherever it fits."""
    choice = consider(call)
    problem = choice.problem
    kernel = rule.choose(choice.candidates, problem)
    assert isinstance(kernel, CpuKernel)
    if problem.k > kernel.max_depth(problem):
        return _in_slices(choice.call, kernel.max_depth(problem), context, call.out)

    limit = context.workspace_limit or workspace_limit(call.kernel)
    threads = max_threads(kernel, problem, limit)
    licence = overflow.licence(call, problem)
    if context.launches is not None and choice.key is not None and licence:
        if len(context.launches) >= _MAX_REMEMBERED:
            context.launches.clear()
        depth = min(licence.max_depth, kernel.max_depth(problem))
        remembered = launch.compile_launch(kernel, problem, threads, depth, licence.guards)
        context.launches[choice.key] = remembered

    compiled = launch.compile_launch(kernel, problem, threads)
    result = entry.enter(compiled, context.workspace, *choice.call)
    if result is None:
        _check_workspace(context.workspace, kernel.workspace(problem))
        # `out` overlaps an input or itself.
        result = _wrapping(call._replace(out=np.array(call.out, call.result_type)), context)
    if call.out is not None and result is not call.out:
        call.out[...] = result
    return result


def _check_workspace(workspace: Array | None, needed: int) -> None:
    if workspace is not None and workspace.nbytes < needed:
        raise ValueError(f"workspace has {workspace.nbytes} bytes, but this call needs {needed}")


def _in_slices(call: Call, depth: int, context: Context, out: Array | None) -> Any:
    """Sum K in slices that the kernel's accumulators can hold."""
    b, total = np.asarray(call.b), np.zeros(call.shape, _INT64)
    for start in range(0, call.a.shape[-1], depth):
        part = slice(start, start + depth)
        b_part = b[part] if b.ndim == 1 else b[..., part, :]
        options = {"overflow": "wrap", "accumulate": True, "kernel": call.kernel}
        _wrapping(Call(call.a[..., part], b_part, total, call.a_zero, call.b_zero, **options), context)
    for addend in (call.bias, call.out if call.accumulate else None):
        if addend is not None:
            total += np.asarray(addend).astype(_INT64)
    return _finish(call._replace(out=out), total)


def _true_sum(call: Call, context: Context) -> Array:
    """With its bias, and whatever it is added to: in int64 if that is safe, else in Python ints."""
    wide = Call(call.a, call.b, dtype=_INT64, overflow="wrap", kernel=call.kernel)
    if overflow.surely_fits(call, _INT64):
        out = call.out.astype(_INT64) if call.accumulate else None
        parameters = {"a_zero": call.a_zero, "b_zero": call.b_zero, "bias": call.bias}
        return np.asarray(_wrapping(wide._replace(out=out, accumulate=call.accumulate, **parameters), context))

    def product(a: Any, b: Any) -> Array:
        return np.asarray(_wrapping(wide._replace(a=a, b=b), context)).astype(object)

    a_ones, b_ones = (np.broadcast_to(np.int8(1), x.shape) for x in (call.a, call.b))
    # A zero point's own K axis, of size 1, stands where the other operand's kept axis does.
    a_zero, b_zero = (np.asarray(zero).astype(object) for zero in (call.a_zero, call.b_zero))
    if call.b.ndim == 1 and a_zero.ndim:
        a_zero = a_zero[..., 0]
    if call.a.ndim == 1 and b_zero.ndim >= min(call.b.ndim, 2):
        b_zero = b_zero.squeeze(-min(call.b.ndim, 2))
    total = product(call.a, call.b) + a_zero * b_zero * call.a.shape[-1]
    if np.any(a_zero):
        total = total - a_zero * product(a_ones, call.b)
    if np.any(b_zero):
        total = total - b_zero * product(call.a, b_ones)
    for addend in (call.bias, call.out if call.accumulate else None):
        if addend is not None:
            total = total + np.asarray(addend).astype(object)
    return np.asarray(total, object)


def _finish(call: Call, total: Array) -> Any:
    """Store a finished sum through the call's stage, as the bias of an empty product."""
    a_shape, b_shape = call.a.shape, call.b.shape
    a = np.empty((*a_shape[:-1], 0), np.int8)
    b = np.empty((*b_shape[:-2], 0, b_shape[-1]) if len(b_shape) > 1 else 0, np.int8)
    options = {"output": call.output, "dtype": call.result_type, "overflow": "wrap"}
    return _wrapping(Call(a, b, call.out, bias=total, **options), Context())


def _wrapped(values: Any) -> Any:
    """Integers beyond 64 bits, reduced to their low 64."""
    if getattr(values, "dtype", None) != np.dtype(object):
        return values
    return np.asarray(values % 2**64, object).astype(np.uint64)
