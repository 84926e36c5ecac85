"""A step as the engine sees it, and choosing its launch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lowgemm.cpu.abi import Launch, Pass
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.binding import launches
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.program.assembler import Path
from lowgemm.dispatch import registry
from lowgemm.graph.views import Axis, Sizes, View
from lowgemm.model.geometry import Geometry, Layout, Strides
from lowgemm.model.problem import Problem
from lowgemm.model.symbolic import Atom, Size, choose, evaluate, less
from lowgemm.selection import rule
from lowgemm.selection.rule import Candidate

LARGE = 1 << 24  # stands for a size that may be anything
_IN_CHAIN = {"block rows": 128, "block start": 1}


class Choice(NamedTuple):
    kernel: str
    launch: Launch
    transposes: bool = False
    rows: object = None  # equal for launches that keep packed rows alike


@dataclass
class Job:
    """Its views have the axes (*batch, down, across), by slot."""

    launch: Size  # an address
    choices: list[Choice]  # that it may be
    batch: Sizes
    m: Size
    n: Size
    k: Size
    views: Sequence[View | None]
    fields: dict[Path, Size] = field(default_factory=dict)  # any others of the frame
    pointers: dict[Path, View] = field(default_factory=dict)  # and those that hold an address


@dataclass
class Lowering:
    example: Callable[[Atom], int]  # its value in the call that the program is made for
    checks: list[tuple[Size, Size]]  # to which a job adds what it assumes
    kernel: registry.Choice = rule.BUILT_IN
    # For a plan: the problems that were met, and every kernel's standing. Then nothing is compiled.
    planned: list[tuple[Problem, tuple[Candidate, ...]]] | None = None

    def likely(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return evaluate(size, lambda x: _IN_CHAIN.get(x.name) or self.example(x))

    def at_most(self, size: Size) -> int:
        """A power of two, which the program then checks."""
        bound = 1 << max(self.likely(size) - 1, 0).bit_length()
        self.checks.append((less(bound, size), 0))
        return bound

    def choose(self, problem: Problem, kernel: registry.Choice = None) -> Choice:
        if self.planned is None:
            return _choice(problem.rounded(), kernel or self.kernel)
        self.planned.append((problem, registry.candidates(CPU, problem, self.kernel)))
        return Choice("", Launch())


@functools.lru_cache(maxsize=256)
def _choice(problem: Problem, wanted: registry.Choice) -> Choice:
    kernel = rule.choose(registry.candidates(CPU, problem, wanted), problem)
    assert isinstance(kernel, CpuKernel)
    passes: list[Pass] = launches.passes_of(kernel, problem)
    launch = launches.bare(passes, launches.products_per_thread(kernel, problem))
    scratch = passes[0].scratch
    rows = kernel, scratch.a, scratch.line_stride, scratch.row_terms, scratch.for_method
    return Choice(kernel.name, launch, bool(passes[0].transposed), rows)


def by_size(size: Size, choices: dict[int, Choice]) -> Size:
    """The address of the launch of the first bound that the size is within, or of the last."""
    (_, last), *others = reversed(choices.items())
    address: Size = ctypes.addressof(last.launch)
    for bound, choice in others:
        address = choose(less(bound, size), address, ctypes.addressof(choice.launch))
    return address


def on_axes(views: Sequence[View], axes: Sequence[Axis]) -> list[View]:
    return [x.with_axes((axis.size, axis.strides[i]) for axis in axes) for i, x in enumerate(views)]


def or_single(axes: list[Axis], views: int) -> list[Axis]:
    return axes or [Axis(1, (0,) * views)]


def layouts(sizes: tuple[int, int, int], views: Sequence[View | None]) -> list[Layout | None]:
    """A symbolic stride counts as a long one, whose code is right for any."""

    def strides(x: View) -> Strides:
        return Strides(
            x.format, (), *(each if isinstance(each, int) else LARGE for each in x.strides[-2:])
        )

    geometry = Geometry(*sizes, (), tuple(x and strides(x) for x in views))
    return [geometry.layout(slot) for slot in range(len(views))]
