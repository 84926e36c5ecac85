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
from typing import Any, NamedTuple

from lowgemm.model.epilogue import ADD_BIAS, ADD_OUT, Operation
from lowgemm.model.formats import F32, I32, I64, Format
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range, Ranges, factor_format

FLOAT_ERROR = 2.0**-20  # covers the few float32 roundings between an estimate and its comparison

# The bytes of a factor and the format of the sums, for each family of integer kernels.
_WIDTHS = ((1, I32), (1, I64), (2, I32), (2, I64), (4, I64), (8, I64))


class Check(NamedTuple):
    """The option of the "check" operation."""

    fits: Format
    bits: int = 0  # in which a doubtful element is summed again; 0 to give up at the first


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

    def __init__(self, problem: Problem, ranges: Ranges, fits: Format) -> None:
        self.problem, self.ranges, self.fits = problem, ranges, fits
        self.depth = problem.rounded().k
        self.sums = ranges.sums(self.depth)
        self.addends = tuple(x for x in problem.epilogue if x in (ADD_BIAS, ADD_OUT))

    def _checking(self, bits: int = 0) -> Operation:
        slots = tuple(x.operands[0] for x in self.addends)
        return Operation("check", slots, Check(self.fits, bits))

    def _estimate(self, scale: float, spread: float, slack: float, **changes: Any) -> Estimate:
        room = Range.of_format(self.fits)
        below = room.low - (room.low > -(2**24))  # float32 has no integer just under a lower one
        limits = (
            below if self.sums.low < room.low else -math.inf,
            room.high + 1 if self.sums.high > room.high else math.inf,
        )
        changes |= {"epilogue": (self._checking(),), "parameters": (), "spans": (None, None)}
        margins = (scale, spread + scale * FLOAT_ERROR, slack * (1 + FLOAT_ERROR), *limits)
        return Estimate(replace(self.problem, **changes), Margins(*margins))

    def shortened(self) -> Iterator[Estimate]:
        """For each family of kernels, the best that it can give."""
        ranges, problem = self.ranges, self.problem
        for nbytes, sums in _WIDTHS:
            if (shifts := self._shifts(nbytes, sums)) is None:
                continue
            short, (a_error, b_error) = ranges.shifted(*shifts), ((1 << x) - 1 for x in shifts)
            a_most, b_most = (x.magnitude for x in ranges.factors())
            slack = self.depth * (a_error * b_most + (a_most + a_error) * b_error)
            a = factor_format(problem.a.format, short.a, prefer_unsigned=True)
            b = problem.factors[1] if problem.packed else factor_format(problem.b.format, short.b)
            scale = 2.0 ** sum(shifts)
            yield self._estimate(scale, 0, slack, factors=(a, b), sums=sums, shifts=shifts)

    def _shifts(self, nbytes: int, sums: Format) -> tuple[int, int] | None:
        """The fewest bits to drop from a and b. A packed b has to stay as it is."""
        a_shift = b_shift = 0
        while a_shift <= 64:
            short = self.ranges.shifted(a_shift, b_shift)
            a_wide, b_wide = (
                factor_format(I64, x).itemsize > nbytes or x.high >= 2**63 for x in short[:2]
            )
            a, b = short.factors()
            if not (a_wide or b_wide):
                if a.times(b).times(Range(0, self.depth)).fits(sums):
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
            yield self._estimate(0, spread, 0, factors=(F32, F32), sums=F32, magnitudes=True)

    def blind(self) -> Estimate:
        """It says nothing, so each element is summed on its own. It needs no other kernel."""
        return self._estimate(0, 0, math.inf)

    def settling(self, estimate: Estimate) -> Estimate:
        """The same, but it settles its doubts where it would give up."""
        epilogue = (self._checking(128 if self.sums.magnitude < 2**127 else 256),)
        return estimate._replace(problem=replace(estimate.problem, epilogue=epilogue))

    def storing(self, exact: Estimate) -> Estimate:
        """One pass that checks and stores, for a result that can be thrown away."""
        check, problem = self.settling(exact).problem, self.problem
        narrowing = Operation("convert", option=problem.sums)
        changes: dict[str, Any] = {
            "factors": check.factors,
            "sums": I64 if I64 in (check.sums, problem.sums) else I32,
            "epilogue": (*check.epilogue, narrowing, *problem.epilogue),
        }
        return exact._replace(problem=replace(problem, **changes))
