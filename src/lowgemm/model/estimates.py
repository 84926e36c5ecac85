"""Checking for overflow where intervals cannot rule it out, at less than the cost of the product.

The operands lose their low bits, so that a narrower and faster kernel can multiply them without
wrapping. That gives each sum to within a known margin, which nearly always shows that it fits.
Where a few outliers would leave nothing of the other values, the magnitudes are multiplied in
float32 instead, which bounds each sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowgemm.model.numbers import Range, Ranges, factor_type
from lowgemm.model.problem import Check, DType, Problem

FLOAT_ERROR = 2.0**-20  # covers the few float32 roundings between an estimate and its comparison

_INT32, _INT64, _FLOAT32 = map(np.dtype, ("i4", "i8", "f4"))
# The bytes of a factor and the type of the sums, for each family of integer kernels.
_WIDTHS = ((1, _INT32), (1, _INT64), (2, _INT32), (2, _INT64), (4, _INT64), (8, _INT64))


class Margins(NamedTuple):
    """A product lies within `spread * |estimate| + slack` of `scale * estimate`."""

    scale: float
    spread: float
    slack: float
    below: float  # a sum fits if it lies strictly between these two
    above: float


class Estimate(NamedTuple):
    problem: Problem  # that computes it
    margins: Margins

    @property
    def is_exact(self) -> bool:
        return self.margins.scale == 1 and not self.margins.slack

    @property
    def is_sharp(self) -> bool:
        """Whether only sums near a limit stay in doubt."""
        return self.margins.slack <= min(-self.margins.below, self.margins.above) / 6


class Estimates:
    """Those for all products of one size class whose values lie in `ranges`."""

    def __init__(self, problem: Problem, ranges: Ranges, dtype: DType) -> None:
        self.problem, self.ranges, self.dtype = problem, ranges, dtype
        self.depth = problem.rounded().k
        self.sums = ranges.sums(self.depth)

    def _estimate(
        self, check: Check, factors: tuple[DType, DType], scale: float, spread: float, slack: float
    ) -> Estimate:
        room = Range.of_type(self.dtype)
        below = room.low - (room.low > -(2**24))  # float32 has no integer just under a lower one
        limits = (
            below if self.sums.low < room.low else -math.inf,
            room.high + 1 if self.sums.high > room.high else math.inf,
        )
        problem = replace(
            self.problem,
            factors=factors,
            check=check,
            spans=(None, None),
            stage=None,
            stage_parameters=(),
            symmetric=False,
        )
        margins = (scale, spread + scale * FLOAT_ERROR, slack * (1 + FLOAT_ERROR), *limits)
        return Estimate(problem, Margins(*margins))

    def shortened(self) -> Iterator[Estimate]:
        """For each family of kernels, the best that it can give."""
        ranges, problem = self.ranges, self.problem
        for nbytes, sum_type in _WIDTHS:
            if (shifts := self._shifts(nbytes, sum_type)) is None:
                continue
            short, (a_error, b_error) = ranges.shifted(*shifts), ((1 << x) - 1 for x in shifts)
            a_most, b_most = (x.magnitude for x in ranges.factors())
            slack = self.depth * (a_error * b_most + (a_most + a_error) * b_error)
            a_type = factor_type(problem.a.dtype, short.a, prefer_unsigned=True)
            b_type = problem.factors[1] if problem.packed else factor_type(problem.b.dtype, short.b)
            check = Check(self.dtype, sum_type, shifts)
            yield self._estimate(check, (a_type, b_type), 2.0 ** sum(shifts), 0, slack)

    def _shifts(self, nbytes: int, sum_type: DType) -> tuple[int, int] | None:
        """The fewest bits to drop from a and b. A packed b has to stay as it is."""
        a_shift = b_shift = 0
        while a_shift <= 64:
            short = self.ranges.shifted(a_shift, b_shift)
            a_wide, b_wide = (
                factor_type(_INT64, x).itemsize > nbytes or x.high >= 2**63 for x in short[:2]
            )
            a, b = short.factors()
            if not (a_wide or b_wide):
                if Range.of_type(sum_type).holds(a.times(b).times(Range(0, self.depth))):
                    return a_shift, b_shift
                b_wide = b.magnitude > a.magnitude and not self.problem.packed
                a_wide = not b_wide
            if b_wide and self.problem.packed:
                break
            a_shift, b_shift = a_shift + a_wide, b_shift + b_wide
        return None

    def magnitudes(self) -> Iterator[Estimate]:
        problem = self.problem
        if not (problem.packed or problem.a_zero or problem.b_zero or self.depth > 1 << 24):
            # Each rounding of a sum of positive terms loses at most one part in 2**24.
            spread = math.exp((self.depth + 4) * 2.0**-23) + FLOAT_ERROR
            yield self._estimate(Check(self.dtype, _FLOAT32), (_FLOAT32, _FLOAT32), 0, spread, 0)

    def blind(self) -> Estimate:
        """It says nothing, so each element is summed on its own. It needs no other kernel."""
        check = Check(self.dtype, self.problem.sum_type)
        return self._estimate(check, self.problem.factors, 0, 0, math.inf)

    def settling(self, estimate: Estimate) -> Estimate:
        """The same, but it settles its doubts where it would give up."""
        assert estimate.problem.check
        check = estimate.problem.check._replace(bits=128 if self.sums.magnitude < 2**127 else 256)
        return estimate._replace(problem=replace(estimate.problem, check=check))

    def storing(self, exact: Estimate) -> Estimate:
        """One pass that checks and stores, for a result that can be thrown away."""
        check = self.settling(exact).problem.check
        assert check
        sum_type = np.promote_types(check.sum_type, self.problem.sum_type)
        check = check._replace(sum_type=sum_type, stores=True)
        factors = exact.problem.factors
        return exact._replace(problem=replace(self.problem, factors=factors, check=check))
