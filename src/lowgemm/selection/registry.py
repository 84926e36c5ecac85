"""The kernels on offer, and their standing for a problem."""

from __future__ import annotations

import functools
from typing import Any

from lowgemm.cpu import catalog
from lowgemm.model.kernel import Kernel
from lowgemm.model.problem import Problem
from lowgemm.selection import rule
from lowgemm.selection.rule import Candidate, Select

Choice = str | Select | Kernel | None


def kernels() -> tuple[Kernel, ...]:
    """The kernels that this machine can run, in the order that settles ties."""
    return catalog.kernels()


def checked(choice: Any) -> Choice:
    if not isinstance(choice, Choice):
        raise TypeError(f"kernel must be part of a name, a Select or a kernel, got {choice!r}")
    return choice


def candidates(problem: Problem, choice: Choice) -> tuple[Candidate, ...]:
    """A forced kernel is judged like any other; it merely has no rivals."""
    if isinstance(choice, Kernel):
        return rule.judge([choice], problem, Select())
    return _judged(problem.rounded(), choice if isinstance(choice, Select) else Select(name=choice or ""))


@functools.lru_cache(maxsize=256)
def _judged(problem: Problem, select: Select) -> tuple[Candidate, ...]:
    return rule.judge(kernels(), problem, select)
