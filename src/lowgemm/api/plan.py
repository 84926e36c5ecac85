"""`plan`: choosing a kernel ahead of the call, and saying why."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy.typing as npt

from lowgemm.api import checks
from lowgemm.api.multiply import as_workspace, multiply
from lowgemm.cpu.binding import entry
from lowgemm.dispatch import backends, planning, tuning
from lowgemm.dispatch.registry import Preferred
from lowgemm.model.arguments import as_array
from lowgemm.model.call import Call, Context
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import Problem
from lowgemm.selection import rule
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
        self.problem, self.candidates, backend = problem, candidates, backends.of(*call.arrays)
        self.kernel = kernel = rule.choose(candidates, problem)
        self._context = planning.limited(Context({}), kernel, problem, call.kernel)
        self.workspace_bytes = planning.workspace_bytes(backend, kernel, problem, self._context)
        self._weights, self._out = None if call.source == STRIDED else call.b, call.out
        self._options = call._replace(kernel=Preferred(kernel, call.kernel))[Slot.A_ZERO :]

    def __call__(
        self, a: npt.ArrayLike, b: Any = None, out: Any = None, workspace: Any = None
    ) -> Any:
        """Run the planned kernel. `out` defaults to the one given to `plan`, if any was.

        A layer's plan takes no `b`. Operands that the kernel cannot take, such as wider values, go
        to the best kernel that can.

        `workspace` is any writable, contiguous buffer of `workspace_bytes`, used by one call at a
        time. With it and `out`, the call allocates nothing large.
        """
        if self._weights and b is not None:
            raise TypeError("a layer's plan takes no b; pass out= and workspace= by name")
        context, out = self._context, self._out if out is None else out
        if workspace is not None:
            context = context._replace(workspace=as_workspace(workspace))
        arguments = (context, a, self._weights or b, out, *self._options)
        result = entry.enter(*arguments)
        return multiply(Call(*arguments[1:]), context) if result is None else result

    def report(self, all_types: bool = True) -> str:
        """Why each kernel won or lost: all of them, or those for the problem's types."""
        shown = [x for x in self.candidates if all_types or x.kernel.suits_types(self.problem)]
        head = f"{self.problem}\nkernel {self.kernel}, workspace {self.workspace_bytes} bytes"
        return f"{head}\n{rule.report(shown)}"

    __str__ = report

    def __repr__(self) -> str:
        return f"<Plan {self.kernel} for {self.problem}>"


class BoundPlan(Plan):
    """The plan of a function that is not `matmul`. It takes that function's arrays, and `out`."""

    __module__ = "lowgemm"

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        problem: Problem,
        candidates: tuple[Candidate, ...],
    ) -> None:
        super().__init__(Call(None, None, kernel=options.get("kernel")), problem, candidates)
        kernel = Preferred(self.kernel, options.get("kernel"))
        self._function = functools.partial(function, **options | {"kernel": kernel})

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        arrays: tuple[Any, ...],
        options: dict[str, Any],
        problem: Problem,
        candidates: tuple[Candidate, ...],
        tune: bool,
    ) -> BoundPlan:
        def runner(candidate: Candidate) -> Callable[[], object]:
            trial = options | {"out": _copy(options.get("out")), "kernel": candidate.kernel}
            return functools.partial(function, *arrays, **trial)

        if tune:
            candidates = tuning.timed(backends.of(), candidates, problem, runner)
        return cls(function, options, problem, candidates)

    def __call__(self, *arrays: Any, **out: Any) -> Any:
        return self._function(*arrays, **out)


def _copy(out: Any) -> Any:
    return out.clone() if hasattr(out, "clone") else copy.deepcopy(out)


def plan(a: npt.ArrayLike, b: npt.ArrayLike, *, tune: bool = False, **options: Any) -> Plan:
    """Choose the kernel that `matmul(a, b, **options)` would run. Printing the plan says why.

    With `tune`, the candidates are timed on these operands instead of estimated. The times are
    remembered on this machine, for later tuned plans of the same kind and size class.
    """
    if unknown := options.keys() - Call._fields:
        raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
    given = Call(a, b, **options)
    checks.check_all_labels(given)
    backend = backends.of(*given.arrays)
    with backend.calling(given._replace(out=None)):
        call = checks.checked(backend.adopt(given, Context({}))[0])
        planned, candidates = planning.plan(backend, call)
    if tune:
        runner = _runner(given, planned.problem)
        candidates = tuning.timed(backend, candidates, planned.problem, runner)
    return Plan(given, planned.problem, candidates)


def _runner(call: Call, problem: Problem) -> Callable[[Candidate], Callable[[], object]]:
    # Tensors stay as they are, since only they can have every type.
    arrays = {n: as_array(n, x) for n in "ab" if isinstance(x := getattr(call, n), list | tuple)}
    trial = call._replace(**arrays, out=_copy(call.out), overflow="wrap")
    operands = trial[: 2 if call.source == STRIDED else 1]
    return lambda candidate: functools.partial(Plan(trial, problem, (candidate,)), *operands)
