"""Python's portable C functions for threads and memory. They need neither objects nor the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any


def function(name: str, returns: Any, *parameters: Any) -> Any:
    """A prototype of our own, since those on `ctypes.pythonapi` are shared with everyone."""
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


def addresses(names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names}


def permanent(nbytes: int) -> int:
    """Zeroed memory that outlasts the interpreter."""
    calloc = function("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    if not (address := calloc(1, nbytes)):
        raise MemoryError
    return int(address)
