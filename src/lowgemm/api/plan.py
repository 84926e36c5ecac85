"""`plan`: choosing a kernel ahead of the call, and saying why."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy.typing as npt

from lowgemm.api import execute
from lowgemm.api.call import Call
from lowgemm.api.run import Context, consider, limited, planned_threads
from lowgemm.cpu.runtime import entry
from lowgemm.model.numbers import as_array
from lowgemm.model.problem import Problem
from lowgemm.selection import rule, tuning
from lowgemm.selection.registry import Preferred
from lowgemm.selection.rule import Candidate


class Plan:
    """A kernel chosen for a problem, with the options of `matmul` bound to it.

    Attributes:
        kernel: The chosen kernel, with `.name`, `.method`, `.isa` and `.attributes`.
        candidates: Every kernel's standing.
        problem: The sizes, types and layouts that were planned for.
        workspace_bytes: The scratch that a call needs, at the thread count of the time.
    """

    __module__ = "lowgemm"

    def __init__(self, call: Call, problem: Problem, candidates: tuple[Candidate, ...]) -> None:
        self.problem, self.candidates = problem, candidates
        self.kernel = kernel = rule.choose(candidates, problem)
        self._context = limited(Context({}), kernel, problem, call.kernel)
        self.workspace_bytes = planned_threads(kernel, problem, self._context) * kernel.workspace(
            problem
        )
        self._out, self._options = (
            call.out,
            call._replace(kernel=Preferred(kernel, call.kernel))[3:],
        )

    def __call__(
        self, a: npt.ArrayLike, b: npt.ArrayLike, out: Any = None, workspace: Any = None
    ) -> Any:
        """Run the planned kernel. `out` defaults to the one given to `plan`, if any was.

        Operands that it cannot take, such as wider values, go to the best kernel that can.

        `workspace` is any writable, contiguous buffer of `workspace_bytes`, used by one call at a
        time. With it and `out`, the call allocates nothing large.
        """
        if out is None:
            out = self._out
        context, options = self._context, self._options
        if workspace is not None:
            context = context._replace(workspace=execute.as_workspace(workspace))
        elif (result := entry.enter(*context, a, b, out, *options)) is not None:
            return result
        return execute.dispatch(Call(a, b, out, *options), context)

    def __str__(self) -> str:
        head = f"{self.problem}\nkernel {self.kernel}, workspace {self.workspace_bytes} bytes"
        return f"{head}\n{rule.report(self.candidates)}"

    def __repr__(self) -> str:
        return f"<Plan {self.kernel} for {self.problem}>"


def plan(a: npt.ArrayLike, b: npt.ArrayLike, *, tune: bool = False, **options: Any) -> Plan:
    """Choose the kernel that `matmul(a, b, **options)` would run. Printing the plan says why.

    With `tune`, the candidates are timed on these operands instead of estimated. The times are
    remembered on this machine, for later tuned plans of the same kind and size class.
    """
    if unknown := options.keys() - Call._fields:
        raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
    given = Call(a, b, **options)
    if execute.uses_gpu(given):
        problem, candidates = execute.gpu_path().consider(given)[:2]
        return Plan(given, problem, _tuned(given, problem, candidates) if tune else candidates)
    _, (_, problem, _), candidates = consider(given.converted().checked())
    return Plan(given, problem, _tuned(given, problem, candidates) if tune else candidates)


def _tuned(
    call: Call, problem: Problem, candidates: tuple[Candidate, ...]
) -> tuple[Candidate, ...]:
    # Tensors stay as they are, since only they can have every type.
    arrays = {n: as_array(n, x) for n in "ab" if isinstance(x := getattr(call, n), list | tuple)}
    out = call.out.clone() if hasattr(call.out, "clone") else copy.deepcopy(call.out)
    trial = call._replace(**arrays, out=out, overflow="wrap")

    def runner(candidate: Candidate) -> Callable[[], object]:
        return functools.partial(Plan(trial, problem, (candidate,)), trial.a, trial.b)

    return tuning.timed(candidates, problem, runner)
