"""How a kernel describes itself to the selection rule."""

from __future__ import annotations

import enum
import math

import numpy.typing as npt

from lowgemm.model.formats import Array
from lowgemm.model.problem import Problem


class Attribute(enum.Flag):
    """Properties that a caller may require or exclude. The low bits are MegEngine's."""

    NONE = 0
    DEFAULT = NONE
    REPRODUCIBLE = 1  # the same bits on every run and at every thread count
    NAIVE = 2  # not tuned for any CPU
    USABLE_DEPEND_ON_SHAPE = 4  # no built-in kernel has either of these two
    ACCURACY_DEPEND_ON_BATCH = 8
    BUILT_IN = 16  # lowgemm's own, as opposed to a registered one


class Kernel:
    """One way to multiply. To add your own, subclass this and `register` an instance.

    It needs a `name` and `multiply`; the rest has defaults. Its name is its descriptor: it is the
    same in every process, and `kernel=name` finds it again.
    """

    name = ""
    method = "custom"
    isa: object = "portable"  # its `str` is a `LOWGEMM_ISA` name
    attributes = Attribute.NONE

    def refusal(self, problem: Problem) -> str | None:
        """Why this kernel cannot compute the problem, or None if it can."""
        return None

    def suits_types(self, problem: Problem) -> bool:
        """Whether it is for such operands at all, and so worth a line in a plan's report."""
        return True

    def recommends(self, problem: Problem) -> bool:
        return True

    def cost(self, problem: Problem) -> float:
        """Estimated cycles on one core; the cheapest kernel wins.

        By default, none for a kernel that recommends itself and no end of them otherwise.
        """
        return 0.0 if self.recommends(problem) else math.inf

    def workspace(self, problem: Problem) -> int:
        """The bytes of scratch memory that one thread needs."""
        return 0

    def multiply(self, a: Array, b: Array, workspace: Array) -> npt.ArrayLike:
        """`a @ b` for two read-only matrices: exact for integers, whose product fits int64.

        Zero points, bias, the overflow check and the output stage are applied afterwards.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define multiply")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"
