"""Running layers on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import functools

import torch

from lowgemm.model.call import Context


@functools.cache
def context_for(threads: int) -> Context:
    """PyTorch's OpenMP workers spin between its operators, and would starve a second pool.

    Where it has no such runtime, lowgemm's own workers stand in, in the same number.
    """
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    team = ctypes.cast(start, ctypes.c_void_p).value or 0 if start else 0
    return Context({}, max_threads=threads, team=team)
