"""`explain`: what a compiled model spends its time on, and what it leaves to torch."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from lowgemm.graph.program import Program
from lowgemm.graph.steps import Map
from lowgemm.torch import compiling

_OWN_CALLS = ("lowgemm.embedding", "lowgemm.grouped_linear")  # which run between stretches


class StepReport(NamedTuple):
    operators: tuple[str, ...]  # torch's, that it stands for
    kernel: str  # "torch" for an operator that was left to it
    shape: tuple[int, ...]  # of its result; a symbolic size has its value in the first call
    seconds: float  # over all its runs, and all threads that took its rows
    reason: str = ""  # why it was left to torch


class Explanation(list[StepReport]):
    """The steps, and then the operators that were left to torch. It prints as a table."""

    @property
    def fallbacks(self) -> list[str]:
        return [x.operators[0] for x in self if x.kernel == "torch"]

    def __str__(self) -> str:
        lines = [f"{'us':>9}  {'kernel':28}{'result':20}operators"]
        for x in self:
            shown = "" if x.reason else f"{1e6 * x.seconds:.1f}"
            what = f"{x.operators[0]} {x.reason}" if x.reason else ", ".join(x.operators)
            lines.append(f"{shown:>9}  {x.kernel:27} {' x '.join(map(str, x.shape)):20}{what}")
        return "\n".join(lines)


class _Observer:
    def __init__(self) -> None:
        self.seconds: dict[Program, Counter[int]] = {}
        self.reasons: dict[tuple[str, str], None] = {}

    def watch(self, program: Program) -> Callable[[int], None]:
        seconds, ends = self.seconds.setdefault(program, Counter()), {0: time.perf_counter()}

        def after(step: int) -> None:
            now, thread = time.perf_counter(), threading.get_ident()
            chain = program.graph.steps[step].chain  # a thread starts on one when all else is done
            began = max(ends[0], ends.get(thread, 0)) if chain else max(ends.values())
            seconds[step] += now - began  # type: ignore[assignment]
            ends[thread if chain else 0] = time.perf_counter()

        return after

    def left_to_torch(self, name: str, reason: str) -> None:
        self.reasons[name, reason] = None


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Run `model(*args, **kwargs)` once, and list its steps and the operators left to torch.

    `model` may also be a method of a compiled model, such as `generate`. A module that is not
    compiled is compiled for this call alone. Timing a step adds about a microsecond to it.
    """
    from lowgemm.torch.backend.stretch import observer

    if isinstance(model, nn.Module) and not compiling.is_compiled(model):
        model = compiling.Compiled(model, {})
    token = observer.set(watcher := _Observer())
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    finally:
        observer.reset(token)
    rows = Explanation()
    for program, seconds in watcher.seconds.items():
        for number, (step, job) in enumerate(zip(program.graph.steps, program.jobs, strict=True)):
            kernels = " or ".join(dict.fromkeys(x.kernel for x in job.choices))
            shape = tuple(
                map(program.likely, step.shape if isinstance(step, Map) else step.writes[0].shape)
            )
            rows += [StepReport(step.names, kernels, shape, seconds[number])] * (number in seconds)
    for name, reason in watcher.reasons:
        kernel, why = (
            ("lowgemm", "is a call of its own") if name in _OWN_CALLS else ("torch", reason)
        )
        rows.append(StepReport((name,), kernel, (), 0, why))
    return rows
