"""The lock for work that a forked child must not inherit half done: importing and compiling."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

lock: Any = threading.RLock()
_others: list[Any] = []


def locked[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run the function under `lock`."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        depth = lock._recursion_count()
        try:
            with lock:
                return function(*args, **kwargs)
        except BaseException:
            # In CPython 3.14, Ctrl-C can land after `with` takes a lock but before its block.
            while lock._recursion_count() > depth:
                lock.release()
            raise

    return guarded


def hold_across_fork(other: Any) -> None:
    """Also hold a lock whose holders never wait for ours. Call this under `lock`."""
    _others.append(other)


def _acquire() -> None:
    lock.acquire()
    for other in _others:
        other.acquire()


def _release() -> None:
    for held in (*_others, lock):
        held.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
