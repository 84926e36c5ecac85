"""Running a graph: making a program for the first call, and another if a call outgrows it."""

from __future__ import annotations

import ctypes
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
_THREADS = number_of("threads")
_TEAM = number_of("job", "team")
_AFTER_STEP = number_of("after_step")

Inputs = Sequence[Any]  # arrays, tensors and ints
Watch = Callable[[Program], Callable[[int], None]]  # gives what to call after each of its steps


def has_form(number: int, format: Format, ndim: int) -> tuple[Size, Size]:
    """The check that must come before any that reads that input's shape."""
    return symbol("form", number), form(code_of(format), ndim)


class Runner:
    """`build` makes the graph, for inputs like those that it is given.

    `is_guarded` promises that tensors are not negated, and need no gradient.
    """

    def __init__(
        self,
        build: Callable[[Inputs], Graph],
        kernel: Choice = None,
        is_guarded: bool = False,
        shows_progress: bool = False,
    ) -> None:
        self.build, self.kernel, self.is_guarded = build, kernel or BUILT_IN, is_guarded
        self.shows_progress = shows_progress  # on a terminal, if compiling takes long
        self.programs: list[Program] = []

    def repeat(
        self, inputs: Inputs, context: Context, watch: Watch | None = None
    ) -> tuple[Array, ...] | None:
        """The results, or None if no program that has been made is for such inputs."""
        for program in self.programs:
            if (results := _run(program, inputs, context, watch)) is not None:
                return results
        return None

    def run(
        self, inputs: Inputs, context: Context, watch: Watch | None = None
    ) -> tuple[Array, ...] | None:
        """None if the graph's own checks refuse the inputs."""
        if (results := self.repeat(inputs, context, watch)) is None:
            program = self.program_for(inputs)
            if (results := _run(program, inputs, context, watch)) is not None:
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
        program = Program(graph, Lowering(_example(inputs), [], self.kernel), self.shows_progress)
        program.frame[number_of("is_guarded")] = self.is_guarded
        return program

    def plan(self, inputs: Inputs) -> tuple[Problem, tuple[Candidate, ...]]:
        """Of a graph that has one product."""
        context = Lowering(_example(inputs), [], self.kernel, planned=[])
        for step in self.build(inputs).steps:
            lower(context, step)
        assert context.planned
        return context.planned[-1]


def _run(
    program: Program, inputs: Inputs, context: Context, watch: Watch | None
) -> tuple[Array, ...] | None:
    frame = program.frame.copy()
    if context.max_threads:
        frame[_THREADS], frame[_TEAM] = context.max_threads, context.team
    if watch:
        callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(watch(program))
        frame[_AFTER_STEP] = ctypes.cast(callback, ctypes.c_void_p).value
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
