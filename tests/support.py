"""Operands in awkward places and layouts, and a way to run one kernel against the reference."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal

import lowgemm as lg
from lowgemm import reference
from lowgemm.dispatch import backends

DATA = Path(__file__).parents[2] / "shared" / "data"

# Under emulation, only the kernels of one instruction set need be run.
ONLY_ISA = os.environ.get("LOWGEMM_TEST_ISA")
COMPANIONS = {"bfdot": "i8mm"}  # a set with no 8-bit kernel is tested with one that has
BYTE_TYPES = (np.int8, np.uint8, np.bool_)
LAYOUTS = ("rows", "columns", "padded", "reversed", "strided", "backwards")

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork or mprotect")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def kernels_of(family, methods=("sweep", "dots", "tiled")):
    return [
        kernel
        for kernel in lg.kernels()
        if f"_{family}_" in kernel.name
        and kernel.method in methods
        and ONLY_ISA in (None, str(kernel.isa), COMPANIONS.get(str(kernel.isa)))
    ]


every_byte_kernel = pytest.mark.parametrize("kernel", kernels_of("int8"), ids=str)


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def values(rng, dtype, *shape):
    """The type's full range, with its two extremes far more often than chance."""
    if dtype is np.bool_:
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    info = np.iinfo(dtype)
    array = np.asarray(rng.integers(info.min, info.max, shape, dtype, endpoint=True))
    pick = rng.random(shape)
    array[pick < 0.1], array[pick > 0.9] = info.min, info.max
    return array


def guarded_memory(nbytes, edge):
    """Bytes whose first or last lies against a page that kills the process when touched."""
    if os.name != "posix":
        return np.empty(nbytes, np.uint8)
    page = mmap.PAGESIZE
    inner = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if edge == "start" else page + inner - nbytes
    return memory[start : start + nbytes]


def placed(array, layout="rows", edge="end"):
    """A copy in the given layout, spanning no more memory than it must, against a guard page."""
    array = np.asarray(array)
    if array.ndim < 2:
        return placed(array.reshape(1, -1), layout, edge).reshape(array.shape)
    *batch, rows, columns = array.shape
    down, across = {
        "rows": (columns, 1),
        "columns": (1, rows),
        "padded": (columns + 5, 1),
        "reversed": (-columns, 1),
        "strided": (3 * columns + 1, 3),
        "backwards": (-1, -rows),
    }[layout]
    strides, step = [down, across], abs(down) * rows + abs(across) * columns
    for size in reversed(batch):
        strides.insert(0, step)
        step *= size
    if not array.size:
        return array.copy()
    strides = [stride * array.itemsize for stride in strides]
    reaches = [stride * (size - 1) for stride, size in zip(strides, array.shape, strict=True)]
    memory = guarded_memory(sum(map(abs, reaches)) + array.itemsize, edge)
    memory[:] = 0xA5
    offset = -sum(reach for reach in reaches if reach < 0)
    result = np.ndarray(array.shape, array.dtype, memory, offset, strides)
    result[...] = array
    return result


def natural_layouts(kernel):
    """Layouts of a and b that the kernel reads in place."""
    return ("rows", "columns") if kernel.method == "dots" else ("rows", "rows")


def supports(kernel, a, b, **options):
    try:
        lg.plan(a, b, kernel=kernel, **options)
    except lg.NoKernelError:
        return False
    return True


def run(kernel, a, b, out=None, **options):
    """Multiply on exactly this kernel, by the slow path and then by the remembered launch."""
    plan = lg.plan(a, b, kernel=kernel, out=out, **options)
    assert plan.kernel is kernel
    before = None if out is None else out.copy()
    first = np.array(plan(a, b))
    assert {launch.kernel for launch in plan._context.launches.values()} <= {kernel}
    if out is not None:
        out[...] = before
    assert_array_equal(plan(a, b), first, strict=True)
    return first


def check(kernel, a, b, out=None, **options):
    typed = options if out is None or "output" in options else options | {"dtype": out.dtype}
    expected = reference.matmul(a, b, **typed)
    assert_array_equal(run(kernel, a, b, out, **options), expected, strict=True)


def forbid_the_general_path(monkeypatch):
    """From now on, a call fails unless the native entry takes it as it comes."""
    monkeypatch.delattr(backends, "of")


def python(code, timeout=120, **environment):
    """Run code in a new process, with `np` and `lg` imported, and return what it prints."""
    source = "import numpy as np, lowgemm as lg\n" + textwrap.dedent(code)
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def outside_data(name):
    if not (DATA / name).exists():
        originals.missing(f"../shared/data/{name}")
    return np.load(DATA / name)
