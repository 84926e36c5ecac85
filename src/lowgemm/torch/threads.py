"""Running layers on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import functools
import os

import torch

from lowgemm.model.call import Context

_FIRST_PROCESS = os.getpid()


@functools.cache
def context_for(threads: int) -> Context:
    """PyTorch's OpenMP workers spin between its operators, and would starve a second pool.

    Where it has no such runtime, lowgemm's own workers stand in, in the same number.
    """
    if os.getpid() != _FIRST_PROCESS:  # OpenMP's threads are gone, and it would wait for them
        return Context({}, max_threads=threads)
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    team = ctypes.cast(start, ctypes.c_void_p).value or 0 if start else 0
    return Context({}, max_threads=threads, team=team)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=context_for.cache_clear)
