"""Threads and memory held between calls."""

from __future__ import annotations

from lowgemm.cpu.binding import scratch
from lowgemm.cpu.runtime import pool, workers
from lowgemm.model.arguments import count


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads, the caller's included. 0 restores the default."""
    pool.set_limit(count("n", n))


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return pool.get_limit()


def release() -> None:
    """End the worker threads and free the scratch memory. The next call rebuilds what it needs.

    It never waits: workers that are in a call end when that call does.
    """
    workers.release()
    scratch.release()
