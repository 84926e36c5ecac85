"""Scratch memory, kept between calls.

The native entry takes an arena out of `arenas` for a call and puts it back after, both under the
GIL. An arena is an ordinary array, so one that is dropped in mid-call lives until the call ends.
"""

from __future__ import annotations

import numpy as np

from lowgemm.cpu.codegen.function import CACHE_LINE
from lowgemm.model.problem import Array

MAX_ARENAS = 64  # callers beyond this many at once allocate their own each time

# Between threads' parts. Hardware prefetches several rows past the end of a buffer, and would take
# the next thread's lines away from it: that doubles some times where cores share no cache.
GAP = 64 << 10

# NumPy asks Linux for huge pages from 4 MB up. In one, a packed block fills L2 evenly and takes
# a single TLB entry.
_HUGE_PAGE = 2 << 20

arenas: list[Array | None] = [None] * MAX_ARENAS


def aligned(nbytes: int, alignment: int = CACHE_LINE) -> Array:
    raw = np.empty(nbytes + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


def new_arena(nbytes: int) -> Array:
    if nbytes <= 128 << 10:
        return aligned(128 << 10)
    return aligned(-(-nbytes // _HUGE_PAGE) * _HUGE_PAGE, _HUGE_PAGE)


def release() -> None:
    arenas[:] = [None] * MAX_ARENAS
