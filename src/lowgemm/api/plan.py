"""`plan`: choosing a kernel ahead of the call, and saying why."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import execute
from lowgemm.api.call import Call
from lowgemm.cpu import launch
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.runtime import entry
from lowgemm.model.problem import Array, Problem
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
        self.problem, self.candidates = problem, candidates
        self.kernel = kernel = rule.choose(candidates, problem)
        self._limit = execute.workspace_limit(call.kernel)
        threads = launch.threads_for(kernel, problem) if isinstance(kernel, CpuKernel) else 1
        threads = min(threads, execute.max_threads(kernel, problem, self._limit))
        self.workspace_bytes = threads * kernel.workspace(problem)
        self._out, self._options = call.out, call._replace(kernel=kernel)[3:]
        self._launches: dict[Any, launch.Compiled] = {}

    def __call__(self, a: npt.ArrayLike, b: npt.ArrayLike, out: Any = None, workspace: Any = None) -> Any:
        """Run the planned kernel. `out` defaults to the one given to `plan`, if any was.

        `workspace` is any writable, contiguous buffer of `workspace_bytes`, used by one call at a
        time. With it and `out`, the call allocates nothing large.
        """
        if out is None:
            out = self._out
        if workspace is not None:
            workspace = _as_workspace(workspace, (a, b, out, *self._options[:3]))
        result = entry.enter(self._launches, workspace, a, b, out, *self._options)
        if result is None:
            context = execute.Context(self._launches, workspace, self._limit)
            return execute.multiply(Call(a, b, out, *self._options), context)
        return result

    def __str__(self) -> str:
        head = f"{self.problem}\nkernel {self.kernel}, workspace {self.workspace_bytes} bytes"
        return f"{head}\n{rule.report(self.candidates)}"

    def __repr__(self) -> str:
        return f"<Plan {self.kernel} for {self.problem}>"


def _as_workspace(buffer: Any, arguments: tuple[Any, ...]) -> Array:
    try:
        if not isinstance(buffer, np.ndarray) and hasattr(buffer, "__dlpack__"):
            buffer = np.from_dlpack(buffer)
        workspace = np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(f"workspace must be a contiguous buffer: {error}") from None
    if not workspace.flags.writeable or getattr(buffer, "dtype", workspace.dtype).hasobject:
        raise ValueError("workspace must be writable, and hold no Python objects")
    if any(hasattr(x, "__dlpack__") and np.may_share_memory(workspace, x) for x in arguments):
        raise ValueError("workspace overlaps another argument")
    return workspace


def plan(a: npt.ArrayLike, b: npt.ArrayLike, **options: Any) -> Plan:
    """Choose the kernel that `matmul(a, b, **options)` would run. Printing the plan says why."""
    if unknown := options.keys() - Call._fields:
        raise TypeError(f"plan() got an unexpected keyword argument {min(unknown)!r}")
    given = Call(a, b, **options)
    choice = execute.consider(given.converted().checked())
    return Plan(given, choice.problem, choice.candidates)
