"""A built-in kernel: one method of multiplying, on one dot instruction."""

from __future__ import annotations

import abc
import functools
import math
import sys
from typing import Any, ClassVar

from lowgemm.cpu.codegen import CACHE_LINE
from lowgemm.cpu.isa import wide
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.methods import cost
from lowgemm.cpu.methods.schedule import Schedule
from lowgemm.cpu.operands import panels
from lowgemm.cpu.operands.reader import Reader
from lowgemm.cpu.operands.sources import SOURCES, StridedRows
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.formats import I8, U8, Format
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem


class CpuKernel(Kernel, abc.ABC):
    """Subclasses see only rounded problems, each way round; the cheaper way runs."""

    isa: Isa
    reads_packed: ClassVar[bool] = False
    sources: ClassVar[tuple[str, ...]] = ("strided",)  # of the rows that it takes
    widens: ClassVar[bool] = True  # whether it works with a `widened` dot

    def __init__(self, isa: Isa, dot: Dot) -> None:
        self.isa, self.dot, self.target = isa, dot, isa.target
        self.name = f"{isa}_{dot.name}_{self.method}"
        self.attributes = Attribute.BUILT_IN | Attribute.REPRODUCIBLE
        if not isa.target.features:
            self.attributes |= Attribute.NAIVE

    @staticmethod
    def suits(isa: Isa, dot: Dot) -> bool:
        """Whether the method is offered on this dot."""
        return not dot.tiled_only

    @abc.abstractmethod
    def layout_refusal(self, problem: Problem) -> str | None:
        """Why the method cannot read the operands this way round."""

    @abc.abstractmethod
    def cycles(self, problem: Problem) -> float:
        """The estimate for one matrix of the batch."""

    @abc.abstractmethod
    def schedule(self, problem: Problem) -> Schedule: ...

    def _format_refusal(self, problem: Problem) -> str | None:
        dot = self.dot
        takes = dot.takes + (dot.converts if problem.sums.is_float else ())
        for format in problem.factors:
            if (U8 if format.scales else format) not in takes:
                return f"does not multiply {format}"
        if dot.sums.is_float and dot.sums != problem.sums:
            return f"sums in {dot.sums}, not in {problem.sums}"
        if problem.a.format in self.dot.leaves and problem.b.format in self.dot.leaves:
            return "is for wider types"
        if problem.source.name not in self.sources:
            return f"does not take {problem.source.name} rows"
        return None

    def suits_types(self, problem: Problem) -> bool:
        return self._format_refusal(problem) is None

    def refusal(self, problem: Problem) -> str | None:
        if problem.device != "cpu":
            return "needs operands in host memory"
        if reason := self._format_refusal(problem):
            return reason
        if not self.max_depth(problem):
            return f"sums in {self.dot.sums}, which is too narrow for this result"
        if problem.packed and not (self.reads_packed and self.fits_packed(problem)):
            return "does not read this packed layout"
        return None if self._ways(problem.rounded()) else self.layout_refusal(problem.rounded())

    def fits_packed(self, problem: Problem) -> bool:
        return panels.layout_of(self.dot) == panels.layout_of(panels.storage_for(problem).dot)

    def source(self, problem: Problem, in_panels: bool) -> StridedRows:
        return SOURCES[problem.source.name](problem, self.target, self.dot, in_panels)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"a kernel belongs to its machine; pickle its name, {self.name!r}")

    def cost(self, problem: Problem) -> float:
        """Infinite where the kernel is to win only for want of a rival."""
        in_slices = self.max_depth(problem) < min(problem.k, wide.DEEPEST)
        competes = self.oriented(problem)[0].m >= self.dot.min_rows and not in_slices
        return self.estimate(problem) if competes else math.inf

    def estimate(self, problem: Problem) -> float:
        return self._ways(problem.rounded())[0][0]

    def repeated_cycles(self, problem: Problem) -> float:
        """The part of `cycles` that each thread on one matrix would spend again."""
        return 0.0

    def shared_cycles(self, problem: Problem) -> float:
        """The part of the estimate that more threads shorten, less what sharing costs."""
        way = self.oriented(problem)[0]
        repeated = self.repeated_cycles(way) if way.batch == 1 else 0
        return max(self.estimate(problem) - repeated - cost.handing_over(way), 1)

    def workspace(self, problem: Problem) -> int:
        """Includes room to align a caller's buffer."""
        way = self.oriented(problem)[0]
        return int(self.for_sums(way).schedule(way).scratch.nbytes) + CACHE_LINE

    def max_depth(self, problem: Problem) -> int:
        """Sums may wrap, unless the result is wider than they are."""
        wider = problem.sums.itemsize > self.dot.sums.itemsize
        can_widen = self.widens and self.dot.exact_depth and not self.dot.own_tile
        return sys.maxsize if not wider else wide.DEEPEST if can_widen else self.exact_depth()

    def exact_depth(self) -> int:
        """The K up to which the dot's own sums cannot wrap."""
        return self.dot.exact_depth

    def for_sums(self, problem: Problem) -> CpuKernel:
        """The kernel that really runs: this one, or its twin with sums that cannot wrap."""
        wraps = self.exact_depth() < problem.k and self.max_depth(problem) < sys.maxsize
        return type(self)(self.isa, wide.widened(self.dot)) if wraps else self

    def oriented(self, problem: Problem) -> tuple[Problem, bool]:
        """The rounded problem as it is to run, and whether that is transposed."""
        return self._ways(problem.rounded())[0][1:]

    @functools.lru_cache(maxsize=256)  # noqa: B019  (kernels live as long as the process)
    def _ways(self, problem: Problem) -> list[tuple[float, Problem, bool]]:
        turns = not problem.packed and problem.source == STRIDED
        ways = [(problem, False)] + [(problem.transposed(), True)] * turns
        costed = [
            (max(problem.batch, 1) * (self.cycles(way) + cost.memory(way)), way, transposed)
            for way, transposed in ways
            if self.layout_refusal(way) is None
        ]
        return sorted(costed, key=lambda way: way[0])

    def readers(self, problem: Problem) -> tuple[Reader, Reader]:
        """B keeps its values, so that its packed form suits any A; A gives way where it must."""
        a_values, b_values = problem.factors
        b_values = I8 if self.dot.b_values else b_values
        factor: Format = self.dot.factor(b_values)
        partner = self.dot.factor(a_values) if self.dot.any_signs else self.dot.partner(factor)
        (a_shift, b_shift), magnitudes = problem.shifts, problem.magnitudes
        a = Reader(problem.a.format, a_values, partner, a_shift, magnitudes)
        return a, Reader(problem.b.format, b_values, factor, b_shift, magnitudes)
