"""The lock for work that a forked child must not inherit half done: importing and compiling."""

from __future__ import annotations

import os
import threading
from typing import Any

lock = threading.RLock()
_others: list[Any] = []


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
