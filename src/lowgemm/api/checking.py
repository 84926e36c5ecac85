"""Choosing how to check a product that may overflow."""

from __future__ import annotations

import math
from typing import NamedTuple

from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.model.estimates import Estimate, Estimates
from lowgemm.selection import registry, rule

_FEW_PRODUCTS = 512  # that are quicker to sum one by one than to estimate
_CLOSE_CYCLES = 3000  # about a microsecond


class Check(NamedTuple):
    estimate: Estimate
    kernel: CpuKernel
    cycles: float


def _priced(estimate: Estimate, choice: registry.Choice = rule.BUILT_IN) -> Check | None:
    best = rule.best(registry.candidates(estimate.problem, choice))
    if not best or not isinstance(best.kernel, CpuKernel):
        return None
    deep_enough = best.kernel.max_depth(estimate.problem) >= estimate.problem.rounded().k
    return Check(estimate, best.kernel, best.cost) if deep_enough else None


def choose(
    estimates: Estimates, kernel: CpuKernel, choice: registry.Choice, may_store: bool
) -> list[Check]:
    """Checks to try in turn, until one passes. The last leaves no doubt.

    There are none where only an unpacked b can be estimated well. `kernel` is to run the product
    after the check, unless the check `may_store` the result itself.
    """
    problem = estimates.problem.rounded()
    found = [check for x in estimates.shortened() if (check := _priced(x))]
    if problem.batch * problem.m * problem.n * problem.k <= _FEW_PRODUCTS:
        return [Check(estimates.settling(estimates.blind()), kernel, 0)]
    sharp = [x for x in found if x.estimate.is_sharp]
    if problem.packed and not sharp:
        return []
    last = min(found, key=lambda x: (x.estimate.margins.slack, x.cycles))
    quick = sharp or [check for x in estimates.magnitudes() if (check := _priced(x))]
    first = min(quick, key=lambda x: x.cycles, default=last)
    if may_store and last.estimate.is_exact:
        fused = _priced(estimates.storing(last.estimate), choice)
        if fused and fused.cycles <= first.cycles + kernel.cost(problem) < math.inf:
            return [fused]
    last = last._replace(estimate=estimates.settling(last.estimate))
    worth_trying = first.cycles + _CLOSE_CYCLES < 0.9 * last.cycles or not sharp
    return [first, last] if worth_trying and quick else [last]
