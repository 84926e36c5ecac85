"""Choosing how to check a product that may overflow. `model/estimates.py` lists the ways."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowgemm.cpu import catalog
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.model.backend import Planned
from lowgemm.model.call import Call
from lowgemm.model.estimates import Estimate, Estimates
from lowgemm.model.kernel import Kernel
from lowgemm.selection import rule

_FEW_PRODUCTS = 512  # that are quicker to sum one by one than to estimate
_CLOSE_CYCLES = 3000  # about a microsecond
_DRAFT_BYTES = 16 << 20
_DRAFT_CYCLES = 3_000_000  # several times what planning takes, which a draft needs on every call


class CheckPass(NamedTuple):
    estimate: Estimate
    kernel: CpuKernel
    cycles: float


def _priced(estimates: Iterable[Estimate], kernels: Sequence[Kernel] = ()) -> list[CheckPass]:
    """Each that some kernel can compute, with the cheapest such kernel."""
    checks = []
    for estimate in estimates:
        problem = estimate.problem.rounded()
        best = rule.best(rule.judge_built_in(kernels or catalog.kernels(), problem, rule.BUILT_IN))
        if best and isinstance(kernel := best.kernel, CpuKernel):
            reaches = kernel.max_depth(problem) >= problem.k
            checks += [CheckPass(estimate, kernel, best.cost)] if reaches else []
    return checks


def choose(planned: Planned) -> list[CheckPass] | Call:
    """Checks to try in turn until one passes, of which the last leaves no doubt.

    Or else a call to make instead: with b unpacked, or with a new result to be copied to `out`.
    """
    call, problem, kernel = planned.call, planned.problem.rounded(), planned.kernel
    assert planned.ranges and call.must_fit and isinstance(kernel, CpuKernel)  # noqa: PT018
    estimates, cycles = Estimates(problem, planned.ranges, call.must_fit), kernel.cost(problem)
    if problem.products <= _FEW_PRODUCTS:
        return [CheckPass(estimates.settling(estimates.blind()), kernel, 0)]
    found = _priced(estimates.shortened())
    sharp = [x for x in found if x.estimate.is_sharp]
    if problem.packed and not sharp:
        return call._replace(b=call.b.plain())
    last = min(found, key=lambda x: (x.estimate.margins.slack, x.cycles))
    quick = sharp or _priced(estimates.magnitudes())
    first = min(quick, key=lambda x: x.cycles, default=last)

    # One pass can check and store, but only into a result that can be thrown away.
    nbytes = 0 if call.out is None else call.out.nbytes
    drafts = cycles > _DRAFT_CYCLES + nbytes and nbytes <= _DRAFT_BYTES and not problem.reads_out
    if last.estimate.is_exact and planned.rivals and (call.out is None or drafts):
        fused = _priced([estimates.storing(last.estimate)], planned.rivals)
        if fused and fused[0].cycles <= first.cycles + cycles:
            return fused if call.out is None else call._replace(out=None, dtype=call.result)
    last = last._replace(estimate=estimates.settling(last.estimate))
    worth_trying = first.cycles + _CLOSE_CYCLES < 0.9 * last.cycles or not sharp
    return [first, last] if worth_trying and quick else [last]
