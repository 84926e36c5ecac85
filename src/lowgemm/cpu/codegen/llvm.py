"""Loading LLVM, and keeping its lock usable whatever an interrupt or a fork does."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from lowgemm.model import forking

_FFI = "llvmlite.binding.ffi"
_half_closed: list[object] = []  # kept for ever, so that their destructors never run


def _llvmlite_lock() -> Any:
    """The `RLock` that llvmlite takes around each call into LLVM, or None before it is imported."""
    ffi = sys.modules.get(_FFI)
    return ffi.lib._lock._lock if ffi and hasattr(ffi, "lib") else None


def _holds_llvmlite_lock() -> bool:
    lock = _llvmlite_lock()
    return bool(lock and lock._is_owned())


def _abandon_objects(interrupt: BaseException) -> None:
    """llvmlite frees a string or an object, and then notes that. Cut short, it would free twice."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals.get("__name__") == _FFI and frame.f_code.co_name == "close":
            _half_closed.append(frame.f_locals["self"])


def uses_llvm[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run the function under our lock, and have it return with llvmlite's lock free.

    llvmlite takes and releases its lock in Python methods. A KeyboardInterrupt inside one of them
    leaves it held, which would hang every other thread that compiles or forks.
    """

    @forking.locked
    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        callers_own = _holds_llvmlite_lock()  # a signal handler can run inside llvmlite
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _abandon_objects(error)
            raise
        finally:  # even on success: Python swallows an interrupt that lands in a destructor
            while not callers_own and _holds_llvmlite_lock():
                _llvmlite_lock().release()

    return guarded


@functools.cache
def llvm() -> Any:
    """`llvmlite.binding`, ready for any target. Only a function that `uses_llvm` may call this."""
    import llvmlite.binding

    # Another user of llvmlite, such as numba, may be inside LLVM when the process forks.
    forking.hold_across_fork(_llvmlite_lock())
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    return llvmlite.binding


@functools.cache
@uses_llvm
def process_triple() -> str:
    """What this process runs as, which under emulation is not what the machine is."""
    return str(llvm().get_process_triple())
