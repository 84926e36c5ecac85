"""Which Arm instructions the operating system reports. LLVM's own list is empty under emulation."""

from __future__ import annotations

import ctypes
import sys

# By LLVM's name: Linux's auxiliary vector entry and bit; macOS's sysctl; Windows's feature number.
_QUERIES = {
    "dotprod": ((16, 20), "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": ((26, 13), "hw.optional.arm.FEAT_I8MM", 66),
    "bf16": ((26, 14), "hw.optional.arm.FEAT_BF16", 68),
}


def sysctl(name: str) -> int:
    """One of macOS's numbers, or 0 if it has none of that name."""
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def _has(linux: tuple[int, int], macos: str, windows: int) -> bool:
    if sys.platform == "darwin":
        return bool(sysctl(macos))
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(windows))
    if sys.platform == "linux":
        entry, bit = linux
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return False


def detect() -> frozenset[str]:
    return frozenset(["neon", *(name for name, queries in _QUERIES.items() if _has(*queries))])
