"""Running a graph: making a program for the first call, and another if a call outgrows it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowgemm.cpu.binding import arguments, programs, tensors
from lowgemm.cpu.operands.packed import code_of
from lowgemm.cpu.program.assembler import number_of
from lowgemm.cpu.program.frame import form
from lowgemm.dispatch.registry import Choice
from lowgemm.graph import passes
from lowgemm.graph.lowering import Lowering, lower
from lowgemm.graph.program import Program
from lowgemm.graph.steps import Graph
from lowgemm.model.call import Context
from lowgemm.model.formats import Array, Format
from lowgemm.model.problem import Problem
from lowgemm.model.symbolic import Atom, Size, symbol
from lowgemm.selection.rule import BUILT_IN, Candidate

_MOST_PROGRAMS = 16
_THREADS, _TEAM, _AFTER_STEP = (
    number_of("threads"),
    number_of("job", "team"),
    number_of("after_step"),
)

Inputs = Sequence[Any]  # arrays, tensors and ints


def has_form(number: int, format: Format, ndim: int) -> tuple[Size, Size]:
    """The check that must come before any that reads that input's shape."""
    return symbol("form", number), form(code_of(format), ndim)


class Runner:
    """`build` makes the graph, for inputs like those that it is given.

    `is_guarded` promises that tensors are not negated, and need no gradient.
    """

    def __init__(
        self, build: Callable[[Inputs], Graph], kernel: Choice = None, is_guarded: bool = False
    ) -> None:
        self.build, self.kernel, self.is_guarded = build, kernel or BUILT_IN, is_guarded
        self.programs: list[Program] = []

    def repeat(self, inputs: Inputs, context: Context) -> tuple[Array, ...] | None:
        """The results, or None if no program that has been made is for such inputs."""
        for program in self.programs:
            if (results := run(program, inputs, context)) is not None:
                return results
        return None

    def run(self, inputs: Inputs, context: Context) -> tuple[Array, ...] | None:
        """None if the graph's own checks refuse the inputs."""
        if (results := self.repeat(inputs, context)) is None:
            program = self.program_for(inputs)
            if (results := run(program, inputs, context)) is not None:
                self.programs = [program, *self.programs][:_MOST_PROGRAMS]
        return results

    def program_for(self, inputs: Inputs) -> Program:
        graph = self.build(inputs)
        for rewrite in passes.PASSES:
            rewrite(graph)
        for x in inputs:
            if isinstance(x, np.ndarray):
                arguments.admit(x.dtype)
            elif not isinstance(x, int):
                tensors.admit(sys.modules["torch"])
        program = Program(graph, Lowering(_example(inputs), [], self.kernel))
        program.frame[number_of("is_guarded")] = self.is_guarded
        return program

    def plan(self, inputs: Inputs) -> tuple[Problem, tuple[Candidate, ...]]:
        """Of a graph that has one product."""
        context = Lowering(_example(inputs), [], self.kernel, planned=[])
        for step in self.build(inputs).steps:
            lower(context, step)
        assert context.planned
        return context.planned[-1]


def run(
    program: Program, inputs: Inputs, context: Context, after_step: int = 0
) -> tuple[Array, ...] | None:
    frame = program.frame.copy()
    if context.max_threads:
        frame[_THREADS], frame[_TEAM] = context.max_threads, context.team
    if after_step:
        frame[_AFTER_STEP] = after_step
    results: tuple[Array, ...] | None = programs.runner()(frame, *inputs)
    return results


def _example(inputs: Inputs) -> Callable[[Atom], int]:
    """It keeps the inputs' sizes, and not the inputs."""
    known: dict[Atom, int] = {}
    for number, x in enumerate(inputs):
        if isinstance(x, int):
            known[Atom("number", (number,))] = x
            continue
        strides = x.strides if hasattr(x, "strides") else [n * x.element_size() for n in x.stride()]
        for name, sizes in (("shape", x.shape), ("stride", strides)):
            known |= {Atom(name, (number, axis)): size for axis, size in enumerate(sizes)}
    return known.__getitem__
