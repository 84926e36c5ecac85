"""Running a checked call: in one launch if that can be done, and else in several."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from lowgemm.cpu.binding import progress
from lowgemm.dispatch import bands, blocks, planning, registry, true_sums
from lowgemm.model.backend import Backend, Planned
from lowgemm.model.call import Call, Context
from lowgemm.model.encoded import Encoded
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.windows import Windows
from lowgemm.selection.rule import BUILT_IN

# A backend may ask for another call instead: with b unpacked, with a copy of `out`, or because
# another thread has changed the values since they were read.
_ATTEMPTS = 8


def run(backend: Backend, call: Call, context: Context) -> Any:
    """The result, which is `call.out` if there is one."""
    out = call.out
    for _ in range(_ATTEMPTS):
        result = backend.repeat(call, context)
        if result is None:
            result = _plan_and_run(backend, call, context)
        if not isinstance(result, Call):
            if out is not None and result is not out:
                out[...] = result
            return result if out is None else out
        call = result
    raise RuntimeError("the operands keep changing while they are multiplied")


def _plan_and_run(backend: Backend, call: Call, context: Context) -> Any:
    if math.prod(call.shape) * call.result.itemsize > sys.maxsize:
        raise MemoryError(f"a result of shape {call.shape} is larger than any address space")
    if isinstance(call.a, Encoded) or isinstance(call.b, Encoded):
        return blocks.multiply(call, functools.partial(run, backend, context=context))
    planned, _ = planning.plan(backend, call)
    kernel, problem, workspace = planned.kernel, planned.problem, context.workspace
    if workspace is not None and workspace.nbytes < (needed := kernel.workspace(problem)):
        raise ValueError(f"workspace has {workspace.nbytes} bytes, but this call needs {needed}")
    context = planning.limited(context, kernel, problem, call.kernel)
    if not registry.holds_for_size_class(problem, call.kernel):
        context = context.forgetful()
    was_cut = call.must_fit and any(map(planning.is_huge, call.arrays))
    is_native = planning.is_built_in(kernel) and (planned.is_safe or backend.can_check(planned))
    if isinstance(call.a, Windows):
        pads = not planned.ranges or planned.ranges.a.fits(problem.a.format)
        in_one = problem.k <= backend.max_depth(planned) and not planning.is_huge(call.a_zero)
        if was_cut or not (is_native and pads and in_one):
            plain = context._replace(launches={}, record=None)
            return bands.multiply(call, functools.partial(run, backend, context=plain))
    if was_cut or not is_native:
        fresh = context._replace(launches={}, workspace=None)
        again = functools.partial(run, backend, context=fresh)
        return true_sums.TrueSums(backend, again, planned, workspace).multiply(call)
    if planned.is_safe and problem.k > (depth := backend.max_depth(planned)):
        return _in_slices(backend, planned, depth, context.forgetful())
    return backend.run(planned, context)


def _in_slices(backend: Backend, planned: Planned, depth: int, context: Context) -> Any:
    call, symmetric = planned.call, planned.problem.symmetric
    a, b = call.a, call.b.plain() if isinstance(call.b, PackedMatrix) else call.b
    total = backend.empty(a, call.shape, call.result)
    total[...] = call.out if call.accumulate else 0
    # A triangle is mirrored over what `out` held, so symmetric slices are added up here.
    summing = call._replace(
        kernel=registry.Preferred(planned.kernel, BUILT_IN),
        out=None if symmetric else total,
        accumulate=not symmetric,
        dtype=call.result,
        overflow="wrap",
    )
    for start in range(0, a.shape[-1], depth):
        part = slice(start, start + depth)
        operands = {"a": a[..., part], "b": b[part] if b.ndim == 1 else b[..., part, :]}
        sliced = summing._replace(**operands, bias=None if start else call.bias)
        result = run(backend, sliced, context)
        if symmetric:
            total += result
        progress.reach(total.size * min(start + depth, a.shape[-1]))
    return total[()]
