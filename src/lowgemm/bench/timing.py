"""Timing contenders fairly on a noisy machine."""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Callable, Mapping

import lowgemm as lg
from lowgemm.dispatch.tuning import measure

_ROUNDS = 3
_FAR_BEHIND, _SLOW_SECONDS = 8, 0.05  # over the second fastest, and for one call
_SETTLE_SECONDS = 0.12  # for the last contender's workers to stop spinning


def best_times(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """They take turns of about that long, so that a noisy moment hits all alike.

    Each must have been called before. One that is slow and far behind is timed just once.
    """
    times = {name: timeit.timeit(call, number=1) for name, call in calls.items()}
    hopeless = max(_FAR_BEHIND * sorted(times.values())[:2][-1], _SLOW_SECONDS)
    for _ in range(_ROUNDS):
        for name in (x for x in calls if times[x] < hopeless):
            time.sleep(_SETTLE_SECONDS * (lg.get_num_threads() > 1))
            bursts = math.ceil(seconds / max(times[name], 1e-3))
            times[name] = min(times[name], *measure([calls[name]], bursts))
    return times
