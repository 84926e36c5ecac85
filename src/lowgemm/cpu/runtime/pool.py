"""The state that all threads share: who is working on what, and how many may."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import sys
from ctypes import Structure, c_int64, c_uint8, c_void_p

from lowgemm.cpu import host
from lowgemm.cpu.codegen import Function, Ref, Routine, Value
from lowgemm.cpu.runtime import system
from lowgemm.model import forking
from lowgemm.model.formats import I32, I64

MAX_THREADS = 256
# As a job's team: its threads are already here, and the pool is reserved. See `borrowing.py`.
BORROWED = 1
THREAD_ID = I32 if sys.platform == "win32" else I64  # a C long


class State(enum.IntEnum):
    IDLE = 0
    ASLEEP = 1
    ASSIGNED = 2
    RUNNING = 3
    AWAITED = 4  # running, and the caller is asleep until it ends
    DISMISSED = 5


class Member(Structure):
    """One thread's state; the first is the caller's. It fills a pair of cache lines."""

    _fields_ = (
        ("state", c_int64),
        ("job", c_void_p),
        ("next_task", c_int64),
        ("end_task", c_int64),
        ("index", c_int64),
        ("wake", c_void_p),  # two locks, held except to signal
        ("done", c_void_p),
        ("_padding", c_uint8 * 72),
    )


class Pool(Structure):
    _fields_ = (
        ("members", Member * MAX_THREADS),
        ("borrowed", Member * MAX_THREADS),  # the states of threads that stand in for the workers
        ("limit", c_int64),  # of threads for one call
        ("workers", c_int64),
        ("guests", c_int64),  # how many of another runtime's threads have joined
        ("in_use", c_void_p),  # a lock
        ("unwanted", c_int64),  # whether the workers are to end as soon as the pool is free
    )


@functools.cache
def _pool() -> Pool:
    """Once it exists, finding it takes no lock."""
    return _only_pool()


@forking.locked
@functools.cache
def _only_pool() -> Pool:
    address = system.permanent(ctypes.sizeof(Pool) + ctypes.sizeof(Member))
    pool = Pool.from_address(address + -address % ctypes.sizeof(Member))
    pool.limit, pool.in_use = min(host.default_threads(), MAX_THREADS), _new_lock()
    return pool


def _new_lock() -> int:
    return int(system.function("PyThread_allocate_lock", c_void_p)())


def imports() -> dict[str, int]:
    names = "allocate_lock acquire_lock acquire_lock_timed release_lock start_new_thread"
    functions = (f"PyThread_{name}" for name in (*names.split(), "get_thread_ident"))
    return {"pool": ctypes.addressof(_pool())} | system.addresses(functions)


def ref(f: Function) -> Ref:
    return Ref(f, f.symbol("pool"), Pool)


def this_thread(f: Function) -> Value:
    return f.call("PyThread_get_thread_ident", THREAD_ID).to(I64)


def lock(f: Function, which: Value, wait: bool = True) -> Value:
    return f.call("PyThread_acquire_lock", I32, which, f.constant(wait, I32)).ne(0)


def unlock(f: Function, which: Value) -> None:
    f.call("PyThread_release_lock", None, which)


class UsesPool(Routine):
    def imports(self) -> dict[str, int]:
        return imports()


def reserve(f: Function) -> Value:
    """Whether the pool was free. If so, it is the caller's until `vacate`."""
    return lock(f, ref(f).in_use, wait=False)


def get_limit() -> int:
    return int(_pool().limit)


def set_limit(threads: int) -> None:
    _pool().limit = min(threads or host.default_threads(), MAX_THREADS)


def has_workers() -> bool:
    return bool(_pool.cache_info().currsize and _pool().workers)


def _forget_workers() -> None:
    """A forked child has none of them, and their locks may be in any state."""
    if _pool.cache_info().currsize:
        pool = _pool()
        for members in (pool.members, pool.borrowed):
            ctypes.memset(members, 0, ctypes.sizeof(members))
        pool.workers, pool.in_use, pool.unwanted = 0, _new_lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
