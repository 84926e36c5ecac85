"""How a kernel describes itself to the selection rule."""

from __future__ import annotations

import abc
import enum

from lowgemm.model.problem import Problem


class Attribute(enum.Flag):
    """Properties that a caller may require or exclude. The bits are MegEngine's."""

    NONE = 0
    REPRODUCIBLE = 1  # the same bits on every run and at every thread count
    NAIVE = 2  # not tuned for any CPU


class Kernel(abc.ABC):
    """One way to multiply."""

    name: str
    method: str
    isa: object  # its `str` is a `LOWGEMM_ISA` name
    attributes: Attribute

    @abc.abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why this kernel cannot compute the problem, or None if it can."""

    @abc.abstractmethod
    def cost(self, problem: Problem) -> float:
        """Estimated cycles on one core. The cheapest kernel wins."""

    @abc.abstractmethod
    def workspace(self, problem: Problem) -> int:
        """The bytes of scratch memory that one thread needs."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"
