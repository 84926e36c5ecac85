"""The one selection rule: of the kernels that qualify, the cheapest; on a tie, the first listed."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowgemm.model.arguments import count
from lowgemm.model.errors import NoKernelError
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem


def _attributes(name: str, given: Any) -> Attribute:
    if isinstance(given, Attribute):
        return given
    if type(given) is int and 0 <= given < 16:
        return Attribute(given)
    if isinstance(given, str) and given.upper() in Attribute.__members__:
        return Attribute[given.upper()]
    if isinstance(given, list | tuple | set | frozenset):
        return functools.reduce(operator.or_, (_attributes(name, x) for x in given), Attribute.NONE)
    raise ValueError(f"{name} takes attributes from {list(Attribute.__members__)}, got {given!r}")


@dataclass(frozen=True, kw_only=True)
class Select:
    """Narrows the choice of kernel.

    `name` is any part of a kernel's name. `workspace_limit` bounds a call's scratch bytes over
    all its threads. `require` and `exclude` take an `Attribute`, its name, or several of either.
    """

    name: str = ""
    method: str | None = None
    workspace_limit: int | None = None
    require: Attribute = Attribute.NONE
    exclude: Attribute = Attribute.NONE

    def __post_init__(self) -> None:
        for field in ("name", "method"):
            if not isinstance(getattr(self, field), str | None):
                raise TypeError(f"{field} must be a string, got {getattr(self, field)!r}")
        if self.workspace_limit is not None:
            count("workspace_limit", self.workspace_limit)
        for field in ("require", "exclude"):
            object.__setattr__(self, field, _attributes(field, getattr(self, field) or ()))

    def objection(self, kernel: Kernel, problem: Problem) -> str | None:
        """Why a kernel that can compute the problem is still ruled out."""
        if self.name and self.name not in kernel.name:
            return f"its name does not contain {self.name!r}"
        if self.method is not None and self.method != kernel.method:
            return f"its method is not {self.method!r}"
        if missing := self.require & ~kernel.attributes:
            return f"is not {missing.name}"
        if unwanted := self.exclude & kernel.attributes:
            return f"is {unwanted.name}"
        limit = self.workspace_limit
        if limit is not None and (needed := kernel.workspace(problem)) > limit:
            return f"needs {needed} bytes of workspace, over the limit of {limit}"
        return None


BUILT_IN = Select(require=Attribute.BUILT_IN)


class Candidate(NamedTuple):
    """A kernel's standing for one problem."""

    kernel: Kernel
    supported: bool  # whether it can compute the problem at all
    reason: str | None  # why it does not qualify
    cost: float  # estimated cycles, or infinity if it is not supported
    seconds: float | None = None  # measured, after tuning

    @property
    def name(self) -> str:
        return self.kernel.name


def judge(kernels: Iterable[Kernel], problem: Problem, select: Select) -> tuple[Candidate, ...]:
    def standing(kernel: Kernel) -> Candidate:
        if refusal := kernel.refusal(problem):
            return Candidate(kernel, False, refusal, math.inf)
        return Candidate(kernel, True, select.objection(kernel, problem), kernel.cost(problem))

    return tuple(map(standing, kernels))


# Built-in kernels never change their minds, and there are many.
judge_built_in = functools.lru_cache(maxsize=256)(judge)


def best(candidates: Sequence[Candidate]) -> Candidate | None:
    qualified = [candidate for candidate in candidates if candidate.reason is None]
    measured = [candidate for candidate in qualified if candidate.seconds is not None]
    figure = operator.attrgetter("seconds" if measured else "cost")
    return min(measured or qualified, key=figure, default=None)


def choose(candidates: Sequence[Candidate], problem: Problem) -> Kernel:
    if winner := best(candidates):
        return winner.kernel
    raise NoKernelError(f"no kernel qualifies for {problem}:\n{report(candidates)}")


def report(candidates: Sequence[Candidate]) -> str:
    """A line for each kernel, saying why it won or lost."""
    winner = best(candidates)

    def verdict(candidate: Candidate) -> str:
        if candidate.reason or not winner:
            return str(candidate.reason)
        if candidate.seconds is not None and winner.seconds is not None:
            ours, least = candidate.seconds, winner.seconds
            figure = f"measured {1e6 * ours:.1f} us"
        else:
            ours, least = candidate.cost, winner.cost
            named = {0: "recommends itself", math.inf: "is not recommended"}
            figure = named.get(ours, f"estimated {ours:,.0f} cycles")
        if candidate is winner:
            return f"chosen: {figure}"
        if ours == least:
            return f"{figure}, but is listed later"
        return f"{figure}, {ours / least:.2f}x as long" if least and ours < math.inf else figure

    width = max((len(candidate.name) for candidate in candidates), default=0)
    ranked = sorted(
        candidates, key=lambda c: (c is not winner, bool(c.reason), c.seconds or math.inf, c.cost)
    )
    return "\n".join(f"  {candidate.name:{width}}  {verdict(candidate)}" for candidate in ranked)
