"""The kernels on offer, and their standing for a problem."""

from __future__ import annotations

import importlib.util
import math
import sys
from typing import Any, NamedTuple

from lowgemm.cpu.backend import CPU
from lowgemm.dispatch import backends
from lowgemm.model.backend import Backend
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.kernel import Attribute, Kernel
from lowgemm.model.problem import Problem
from lowgemm.selection import rule
from lowgemm.selection.rule import Candidate, Select


class Preferred(NamedTuple):
    """A plan's kernel, and what to choose from for values or layouts that it cannot take."""

    kernel: Kernel
    otherwise: Any


Choice = str | Select | Kernel | Preferred | None

launches: dict[Any, Any] = {}  # what `matmul` has chosen, by kind of call
_registered: dict[str, Kernel] = {}


def kernels() -> tuple[Kernel, ...]:
    """The kernels that this machine can run, in the order that settles ties."""
    torch = sys.modules.get("torch")  # without it, no array can be on a GPU
    has_gpu = torch and torch.cuda.is_available() and importlib.util.find_spec("triton")
    return (*_registered.values(), *CPU.kernels(), *(backends.gpu().kernels() if has_gpu else ()))


def register(kernel: Kernel) -> None:
    """Add your own kernel to every later selection, in place of any of yours with its name."""
    if not isinstance(kernel, Kernel) or type(kernel).multiply is Kernel.multiply:
        raise TypeError(
            f"kernel must be a lowgemm.Kernel that defines multiply, got {type(kernel)}"
        )
    name = kernel.name
    if not isinstance(name, str) or not name or any(name == x.name for x in CPU.kernels()):
        raise ValueError(f"a kernel needs a name that no built-in one has, got {name!r}")
    if not isinstance(kernel.attributes, Attribute) or Attribute.BUILT_IN in kernel.attributes:
        raise TypeError(
            f"attributes must be a lowgemm.Attribute without BUILT_IN, got {kernel.attributes!r}"
        )
    _registered[name] = kernel
    launches.clear()


def unregister(name: str) -> None:
    """Take a kernel that you registered out of the selection."""
    if _registered.pop(name, None) is None:
        raise ValueError(f"no kernel named {name!r} is registered")


def checked(choice: Any) -> Choice:
    if isinstance(choice, Kernel) and not choice.name:
        raise TypeError(f"kernel needs a name, and this {type(choice).__name__} has none")
    if not isinstance(choice, Choice):
        raise TypeError(f"kernel must be part of a name, a Select or a kernel, got {choice!r}")
    return choice


def _is_for_users_kernels(problem: Problem) -> bool:
    """They multiply NumPy's matrices, and return a matrix."""
    in_numpy = problem.device == "cpu" and problem.a.format.in_numpy and problem.b.format.in_numpy
    return in_numpy and problem.source == STRIDED and problem.stores


def candidates(backend: Backend, problem: Problem, choice: Choice) -> tuple[Candidate, ...]:
    """A forced kernel is judged like any other; it merely has no rivals."""
    if isinstance(choice, Preferred):
        first = candidates(backend, problem, choice.kernel)
        return first if rule.best(first) else candidates(backend, problem, choice.otherwise)
    if isinstance(choice, Kernel):
        if not (Attribute.BUILT_IN in choice.attributes or _is_for_users_kernels(problem)):
            return (Candidate(choice, False, "needs plain operands in host memory", math.inf),)
        return rule.judge([choice], problem, Select())
    select = choice if isinstance(choice, Select) else Select(name=choice or "")
    own = tuple(_registered.values()) if _is_for_users_kernels(problem) else ()
    sizes = problem.rounded() if problem.device == "cpu" else problem
    return rule.judge(own, problem, select) + rule.judge_built_in(backend.kernels(), sizes, select)


def holds_for_size_class(problem: Problem, choice: Choice) -> bool:
    """Whether the choice may be remembered. Users' kernels rule that out: they see exact sizes."""
    has_rivals = _registered and _is_for_users_kernels(problem)
    return not has_rivals or isinstance(choice, Kernel | Preferred)
