"""Replacing estimates with measured times, which are kept in the compile cache."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable

from lowgemm.cpu.codegen import cache
from lowgemm.dispatch.planning import is_built_in
from lowgemm.model.backend import Backend
from lowgemm.model.problem import Problem
from lowgemm.selection.rule import Candidate

_HOPELESS = 8  # times the best estimate; estimates are not that far out
_ROUNDS = 5
_BURST_SECONDS = 1e-3


def timed(
    backend: Backend,
    candidates: tuple[Candidate, ...],
    problem: Problem,
    runner: Callable[[Candidate], Callable[[], object]],
) -> tuple[Candidate, ...]:
    qualified = [candidate for candidate in candidates if candidate.reason is None]
    least = min((c.cost for c in qualified if c.cost), default=math.inf)
    # A user's kernel may have no estimate, which is a reason to measure it.
    rivals = [c for c in qualified if c.cost <= _HOPELESS * least or not is_built_in(c.kernel)]
    names = [candidate.name for candidate in rivals]
    machine, clock = backend.stopwatch(problem)
    description = repr(("times", machine, problem.rounded(), names))
    if stored := cache.read(description):
        seconds = json.loads(stored)
    else:
        seconds = measure([runner(candidate) for candidate in rivals], clock=clock)
        cache.write(description, json.dumps(seconds).encode())
    by_name = dict(zip(names, seconds, strict=True))
    return tuple(c._replace(seconds=by_name.get(c.name)) for c in candidates)


def measure(
    calls: list[Callable[[], object]],
    rounds: int = _ROUNDS,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each call's best time. They take turns, so that a noisy moment hits all alike."""

    def burst(call: Callable[[], object], repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            call()
        return max(clock() - start, 1e-9) / repeats

    for call in calls:
        call()  # compiles
    counts = [math.ceil(_BURST_SECONDS / burst(call, 1)) for call in calls]
    times = [list(map(burst, calls, counts)) for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]
