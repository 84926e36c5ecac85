"""Timing contenders fairly on a noisy machine."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

import lowgemm as lg
from lowgemm.dispatch.tuning import measure

_ROUNDS = 3
_SETTLE_SECONDS = 0.12  # for the last contender's workers to stop spinning


def best_times(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """They take turns of about that long, so that a noisy moment hits all alike."""
    times = dict.fromkeys(calls, math.inf)
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS * (lg.get_num_threads() > 1))
            bursts = math.ceil(seconds / max(times[name], 1e-3))
            times[name] = min(times[name], *measure([call], max(bursts, 1)))
    return times
