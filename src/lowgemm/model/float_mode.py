"""Keeping the caller's floating-point settings out of the arithmetic that Python does for us.

A thread may have another rounding mode (`fesetround`), may flush subnormal numbers
(`torch.set_flush_denormal`), or may have told NumPy to raise on underflow. Generated code has its
own guard, in `cpu/codegen/float_mode.py`.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import numpy as np

_ENVIRONMENT_BYTES = 64  # `fenv_t` has at most 32

# C's `FE_DFL_ENV` is a macro, so each C library's value is spelt out.
_default: object
if sys.platform == "win32":
    _libc = ctypes.CDLL("ucrtbase")
    _default = (ctypes.c_uint32 * 2)(0x3F00003F, 0)
elif sys.platform == "darwin":
    _libc = ctypes.CDLL(None)
    _default = ctypes.byref(ctypes.c_char.in_dll(_libc, "_FE_DFL_ENV"))
else:
    _libc = ctypes.CDLL("libm.so.6")
    _default = ctypes.c_void_p(-1)


@contextlib.contextmanager
def standard_floats() -> Iterator[None]:
    """Round to nearest, keep subnormal numbers and let them arise. It is also a decorator."""
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libc.fegetenv(saved)
    try:
        _libc.fesetenv(_default)
        with np.errstate(under="ignore"):
            yield
    finally:
        _libc.fesetenv(saved)
