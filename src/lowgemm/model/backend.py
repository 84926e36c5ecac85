"""What a kind of device has to supply. `dispatch` does the rest, the same way for all."""

from __future__ import annotations

import abc
import contextlib
import sys
from typing import Any, NamedTuple

from lowgemm.model.call import Call, Context
from lowgemm.model.formats import Format
from lowgemm.model.geometry import Geometry, Shape, Slot
from lowgemm.model.kernel import Kernel
from lowgemm.model.problem import Problem
from lowgemm.model.ranges import Range, Ranges


class Planned(NamedTuple):
    """A checked call, with its problem and the kernel that is to run it."""

    call: Call
    geometry: Geometry
    problem: Problem
    measured: dict[Slot, Range | None]  # as the backend gave them
    ranges: Ranges | None  # of integers: those that were measured, and else their formats'
    kernel: Kernel
    rivals: tuple[Kernel, ...]  # the built-in kernels that the call's `kernel` allows

    @property
    def safe_depth(self) -> int:
        """The K up to which no call with these ranges can overflow."""
        format = self.call.must_fit
        return self.ranges.safe_depth(format) if self.ranges and format else sys.maxsize

    @property
    def is_safe(self) -> bool:
        return self.problem.k <= self.safe_depth or 0 in self.call.shape


class Backend(abc.ABC):
    # Arrays

    @abc.abstractmethod
    def calling(self, given: Call) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all work on a caller's arrays."""

    @abc.abstractmethod
    def adopt(self, given: Call, context: Context) -> tuple[Call, Context]:
        """With each array in the one form that this backend works on."""

    @abc.abstractmethod
    def deliver(self, given: Call, result: Any, context: Context) -> Any:
        """The result in the form that the caller's arrays had, or in the caller's `out`."""

    @abc.abstractmethod
    def as_workspace(self, buffer: Any) -> Any:
        """A caller's buffer as flat bytes."""

    @abc.abstractmethod
    def empty(self, like: Any, shape: Shape, format: Format) -> Any: ...

    @abc.abstractmethod
    def pack(self, b: Any) -> Any:
        """A snapshot of an array: a `PackedMatrix`, or a copy if that is read as fast."""

    @abc.abstractmethod
    def range_of(self, array: Any) -> Range:
        """Reads every value of an adopted array."""

    # Planning, which runs no kernel

    @abc.abstractmethod
    def kernels(self) -> tuple[Kernel, ...]: ...

    @abc.abstractmethod
    def describe(self, call: Call, geometry: Geometry) -> tuple[Problem, dict[Slot, Range | None]]:
        """The problem, and the ranges of those arrays that are worth reading on every call."""

    def threads(self, kernel: Kernel, problem: Problem) -> int:
        """How many threads would each need the kernel's workspace."""
        return 1

    def max_depth(self, planned: Planned) -> int:
        """Beyond this K, the product is to be run in slices."""
        return sys.maxsize

    def can_check(self, planned: Planned) -> bool:
        """Whether `run` takes this call although it is not safe, and raises if it overflows."""
        return False

    # Running

    def shortcut(self, given: Call, context: Context) -> Any:
        """The delivered result of a call that `repeat` can take just as it was given, or None."""
        return None

    @abc.abstractmethod
    def repeat(self, call: Call, context: Context) -> Any:
        """Run an unchecked call as an earlier one of its kind ran, or else return None."""

    @abc.abstractmethod
    def run(self, planned: Planned, context: Context) -> Any:
        """Return the result, or a `Call` to make instead. It remembers what `repeat` needs."""

    @abc.abstractmethod
    def stopwatch(self, problem: Problem) -> tuple[object, Any]:
        """What tells this machine's timings from others', and a clock that waits for its work."""
