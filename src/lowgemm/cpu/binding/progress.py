"""Long calls: ten times a second their caller returns to Python, for signals and progress bars."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from lowgemm.cpu.abi import POLL_MS, Stop, TasksRef
from lowgemm.cpu.binding import cpython
from lowgemm.cpu.codegen import POINTER, Function, Ref, Routine, Value
from lowgemm.cpu.runtime import pool, system
from lowgemm.model.bars import Bar
from lowgemm.model.formats import I32, I64

_LONG = 200  # times the work that pays for a thread: about half a millisecond
_FUNCTIONS = """
    PyThread_get_thread_ident PyEval_SaveThread PyEval_RestoreThread PyLong_FromLongLong
    PyObject_CallOneArg Py_DecRef
"""
_current = threading.local()


@contextlib.contextmanager
def bar(products: int) -> Iterator[None]:
    """Show a bar for the calls that this thread makes meanwhile."""
    with Bar(total=products, unit=" products", unit_scale=True) as _current.bar:
        try:
            yield
            _current.bar.update(products - _current.bar.n)
        finally:
            _current.bar = None


class _Visits(ctypes.Structure):
    """Callers' returns to Python, in the whole process."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("under_way", "closed", "forks"))


@functools.cache
def _visits() -> _Visits:
    visits = _Visits.from_address(system.permanent(ctypes.sizeof(_Visits)))
    atexit.register(_close, visits)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(_after_fork, visits))
    return visits


def _close(visits: _Visits) -> None:
    """Python kills a daemon thread that asks for the GIL while it exits.

    Its job, which lies on its stack, would vanish under the workers. So none asks from now on.
    """
    visits.closed = 1
    while True:
        time.sleep(0)  # hands the GIL over, which also orders the store before the load
        if not visits.under_way:
            return


def _after_fork(visits: _Visits) -> None:
    visits.under_way, visits.forks = 0, visits.forks + 1


def _refuse_to_go_on(_products: int) -> None:
    raise RuntimeError("a signal handler forked during this call, and its threads are not here")


def advance(products: int) -> None:
    """Merely running this lets Python call its signal handlers."""
    shown = getattr(_current, "bar", None)
    if shown is not None:
        shown.update(min(products, shown.total - shown.n))


def reach(products: int) -> None:
    """Count work that was done in calls too short to report it."""
    advance(max(products - getattr(getattr(_current, "bar", None), "n", 0), 0))


def imports() -> dict[str, int]:
    return cpython.addresses(_FUNCTIONS.split())


def _milliseconds(f: Function) -> Value:
    if sys.platform == "win32":
        return f.call("clock", I64)
    now = f.stack(16)
    f.call("clock", I32, f.constant(time.CLOCK_MONOTONIC, I32), now)
    return f.load(now) * 1000 + f.load(now + 8) // 1_000_000


@dataclass(frozen=True)
class Poll(Routine):
    """Counts some products as done. Returns the job's `Stop`, which is 0 while it goes on."""

    returns = I64

    def imports(self) -> dict[str, int]:
        if sys.platform == "win32":
            clock = ctypes.windll.kernel32.GetTickCount64
        else:
            clock = ctypes.CDLL(None).clock_gettime
        known = cpython.identities(advance=advance, refuse=_refuse_to_go_on)
        known |= imports() | {"visits": ctypes.addressof(_visits())}
        return known | {"clock": ctypes.cast(clock, ctypes.c_void_p).value or 0}

    def emit(self, f: Function, job: TasksRef, products: Value) -> None:
        cancelled = job.field("cancelled").address
        f.atomic("add", job.field("done").address, products)
        with f.when(pool.this_thread(f).eq(job.caller) & f.atomic_load(cancelled).eq(0)):
            now = _milliseconds(f)
            with f.when(job.polled.eq(0)):
                job.polled = now
            with f.when(now - job.polled >= POLL_MS):
                job.polled = now
                self._visit_python(f, job)
        f.ret(f.atomic_load(cancelled))

    def _visit_python(self, f: Function, job: Ref) -> None:
        visits = Ref(f, f.symbol("visits"), _Visits)
        under_way, forks = visits.field("under_way").address, visits.forks
        f.atomic("add", under_way, 1)
        with f.when(f.atomic_load(visits.field("closed").address).eq(0)):
            f.call("PyEval_RestoreThread", None, job.python)
            done = f.atomic("xchg", job.field("done").address, 0)
            amount = f.call("PyLong_FromLongLong", POINTER, done)
            result = f.variable(amount)
            with f.when(amount.ne(0)):
                result.set(f.call("PyObject_CallOneArg", POINTER, f.symbol("advance"), amount))
                cpython.decref(f, result)
                with f.when(result.ne(0) & visits.forks.ne(forks) & (job.threads > 1)):
                    result.set(f.call("PyObject_CallOneArg", POINTER, f.symbol("refuse"), amount))
                cpython.decref(f, amount)
            with f.when(result.eq(0)):
                f.atomic("or", job.field("cancelled").address, Stop.BY_POLL)
            f.call("PyEval_SaveThread", POINTER)
        with f.when(visits.forks.eq(forks)):
            f.atomic("add", under_way, -1)


@contextlib.contextmanager
def unlocked(f: Function, job: Ref, poll: Poll, worth: Value, pays: Value) -> Iterator[None]:
    """Run the body without the GIL if that `pays`, and have the job poll if it is long."""
    job.poll, job.cancelled = cpython.null(f), 0
    with f.when(pays):
        job.python = f.call("PyEval_SaveThread", POINTER)
        with f.when(worth >= _LONG):
            job.poll, job.caller = f.address_of(poll), pool.this_thread(f)
            job.polled = job.done = 0
    yield
    with f.when(pays):
        f.call("PyEval_RestoreThread", None, job.python)
