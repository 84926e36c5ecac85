"""The context under which the native entry takes a convolution."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lowgemm.cpu.abi import WindowSizes
from lowgemm.cpu.codegen import Target, compiler
from lowgemm.cpu.runtime.describe_windows import DescribeWindows, fields_of
from lowgemm.model.call import Context
from lowgemm.model.epilogue import Source
from lowgemm.model.windows import Convolution


@functools.lru_cache(maxsize=1024)
def _launches(source: Source, max_threads: int | None, team: int) -> dict[Any, Any]:
    """Keys say nothing of these three, so each has launches of its own."""
    return {}


def for_windows(sizes: Convolution, base: Context) -> Context:
    fields = np.frombuffer(bytes(WindowSizes(**fields_of(sizes))), np.int64)
    record = np.array([compiler.address(DescribeWindows(Target())), *fields])
    return base._replace(
        launches=_launches(sizes.source, base.max_threads, base.team), record=record
    )
