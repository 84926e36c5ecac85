"""Contexts under which the native entry takes calls that are not plain matrix products."""

from __future__ import annotations

import functools
from ctypes import Structure
from typing import Any

import numpy as np

from lowgemm.cpu.codegen import Target, compiler
from lowgemm.cpu.runtime import describe_windows
from lowgemm.cpu.runtime.describe import Describe
from lowgemm.model.call import Context
from lowgemm.model.epilogue import Source
from lowgemm.model.windows import Convolution


@functools.lru_cache(maxsize=1024)
def _launches(source: Source, max_threads: int | None, team: int) -> dict[Any, Any]:
    """Keys say nothing of these three, so each has launches of its own."""
    return {}


def _context(base: Context, source: Source, describer: type[Describe], sizes: Structure) -> Context:
    record = np.array(
        [compiler.address(describer(Target())), *np.frombuffer(bytes(sizes), np.int64)]
    )
    return base._replace(launches=_launches(source, base.max_threads, base.team), record=record)


def for_windows(sizes: Convolution, base: Context) -> Context:
    record = describe_windows.record_of(sizes)
    return _context(base, sizes.source, describe_windows.DescribeWindows, record)
