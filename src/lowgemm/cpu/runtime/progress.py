"""Long calls: ten times a second their caller returns to Python, for signals and progress bars."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Tasks
from lowgemm.cpu.runtime import cpython

# Taking the GIL back can cost the 5 ms for which another thread may keep it.
INTERVAL_MS = 100

_FUNCTIONS = """
    PyThread_get_thread_ident PyEval_SaveThread PyEval_RestoreThread PyLong_FromLongLong
    PyObject_CallOneArg Py_DecRef
"""
_current = threading.local()


@contextlib.contextmanager
def bar(products: int) -> Iterator[None]:
    """Show a bar for the calls that this thread makes meanwhile."""
    with tqdm(total=products, unit=" products", unit_scale=True) as _current.bar:
        try:
            yield
            _current.bar.update(products - _current.bar.n)
        finally:
            _current.bar = None


def advance(products: int) -> None:
    """Merely running this lets Python call its signal handlers."""
    shown = getattr(_current, "bar", None)
    if shown is not None:
        shown.update(min(products, shown.total - shown.n))


def reach(products: int) -> None:
    """Count work that was done in calls too short to report it."""
    advance(max(products - getattr(getattr(_current, "bar", None), "n", 0), 0))


def _milliseconds(f: Function) -> Value:
    if sys.platform == "win32":
        return f.call("clock", I64)
    now = f.stack(16)
    f.call("clock", I32, f.constant(time.CLOCK_MONOTONIC, I32), now)
    return f.load(now) * 1000 + f.load(now + 8) // 1_000_000


def this_thread(f: Function) -> Value:
    # The result is a C long, which has 32 bits on Windows.
    return f.call("PyThread_get_thread_ident", I32 if sys.platform == "win32" else I64).to(I64)


@dataclass(frozen=True)
class Poll(Routine):
    """Counts some products as done. Returns 1 once the job is cancelled, with the exception set."""

    parameters = (POINTER, I64)
    returns = I64

    def imports(self) -> dict[str, int]:
        if sys.platform == "win32":
            clock = ctypes.windll.kernel32.GetTickCount64
        else:
            clock = ctypes.CDLL(None).clock_gettime
        known = cpython.identities(advance=advance) | cpython.addresses(_FUNCTIONS.split())
        return known | {"clock": ctypes.cast(clock, ctypes.c_void_p).value or 0}

    def emit(self, f: Function, job_address: Value, products: Value) -> None:
        job = Ref(f, job_address, Tasks)
        done, cancelled = job.member("done").address, job.member("cancelled").address
        f.atomic("add", done, products)
        with f.when(this_thread(f).eq(job.caller) & f.atomic_load(cancelled).eq(0)):
            now = _milliseconds(f)
            with f.when(job.polled.eq(0)):
                job.polled = now
            with f.when(now - job.polled >= INTERVAL_MS):
                job.polled = now
                f.call("PyEval_RestoreThread", None, job.python)
                amount = f.call("PyLong_FromLongLong", POINTER, f.atomic("xchg", done, 0))
                with f.when(amount.ne(0)):
                    result = f.call("PyObject_CallOneArg", POINTER, f.symbol("advance"), amount)
                    f.atomic("xchg", cancelled, result.eq(0).to(I64))
                    f.call("Py_DecRef", None, result)
                    f.call("Py_DecRef", None, amount)
                f.atomic("add", cancelled, amount.eq(0).to(I64))
                f.call("PyEval_SaveThread", POINTER)
        f.ret(f.atomic_load(cancelled))
