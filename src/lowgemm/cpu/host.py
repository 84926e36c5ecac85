"""Facts about this machine that the CPU or the operating system knows: features, caches, CPUs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from lowgemm.cpu import arm_features
from lowgemm.cpu.arm_features import sysctl
from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.codegen.target import host_architecture


class Caches(NamedTuple):
    """Bytes of data cache for one core. The defaults are small enough for most CPUs since 2017."""

    l1: int = 32 << 10
    l2: int = 512 << 10


@functools.cache
def features() -> frozenset[str]:
    """By LLVM's names. On x86, LLVM also checks that the system saves the registers."""
    return arm_features.detect() if host_architecture() == "aarch64" else compiler.host_features()


def has_spare_vector_pipes() -> bool:
    """Whether simple vector operations run beside the multiplies for nothing, as on Zen."""
    return compiler.host_cpu().startswith("znver")


def _linux_caches() -> dict[str, int]:
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((entry / x).read_text().strip() for x in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2"):
                sizes[f"l{level}"] = int(size.removesuffix("K")) << 10
    return sizes


def _windows_caches() -> dict[str, int]:
    # A SYSTEM_LOGICAL_PROCESSOR_INFORMATION that holds a CACHE_DESCRIPTOR, with only what we read.
    record, relation_cache, instruction_cache = struct.Struct("<QI4xB3xII4x"), 2, 1
    query = ctypes.CDLL("kernel32").GetLogicalProcessorInformation
    nbytes = ctypes.c_uint32(0)
    query(None, ctypes.byref(nbytes))  # fails, and says how much room it needs
    records = ctypes.create_string_buffer(nbytes.value)
    query(records, ctypes.byref(nbytes))
    return {
        f"l{level}": size
        for cpus, relation, level, size, kind in record.iter_unpack(records.raw)
        if cpus & 1 and relation == relation_cache and kind != instruction_cache and level in (1, 2)
    }


@functools.cache
def caches() -> Caches:
    """Those of the first CPU."""
    if sys.platform == "darwin":
        # Its L2 is that of a cluster of cores, which the ceiling below allows for.
        sizes = {"l1": sysctl("hw.l1dcachesize"), "l2": sysctl("hw.l2cachesize")}
    else:
        sizes = _windows_caches() if sys.platform == "win32" else _linux_caches()
    # Virtual machines report nonsense at times, and the scratch budget needs a ceiling.
    return Caches(**{name: min(max(size, 16 << 10), 4 << 20) for name, size in sizes.items()})


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs' worth of time this process's cgroups allow."""
    quota, top = math.inf, root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # version 2
                mounts, files = [top], ["cpu.max"]
            elif "cpu" in controllers.split(","):
                # The folder's name need not list the controllers in the same order.
                mounts = [path for path in top.iterdir() if "cpu" in path.name.split(",")]
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            leaf = Path(group.lstrip("/"))
            for folder in (mount / level for mount in mounts for level in (leaf, *leaf.parents)):
                with contextlib.suppress(OSError, ValueError):  # no such level, or no limit on it
                    words = " ".join((folder / name).read_text() for name in files).split()
                    if int(words[0]) > 0:
                        quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def default_threads() -> int:
    own = os.environ.get("LOWGEMM_NUM_THREADS", "").strip()
    if own and not own.isdecimal():
        raise ValueError(f"LOWGEMM_NUM_THREADS must be a whole number, got {own!r}")
    # OpenMP takes a list, with one count for each level of nesting.
    for setting in (own, os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()):
        if setting.isdecimal() and int(setting):
            return int(setting)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cpus or 1, cpu_quota()))
