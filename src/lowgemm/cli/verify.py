"""Check every kernel that this machine can run against the NumPy reference."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

import lowgemm as lg
from lowgemm import reference
from lowgemm.cli import info
from lowgemm.cpu import catalog
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.model import formats
from lowgemm.model.formats import Array
from lowgemm.model.ranges import Range

# For each family: operand types that need it, and the options under which it may run.
_FAMILIES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "int8": (["int8 int8", "uint8 int8", "uint8 uint8"], {}),
    "int7": (["int8 int8", "uint8 uint8"], {}),
    "int16": (["int16 int16"], {}),
    "int16wrap": (["int16 int16"], {"dtype": np.int32, "overflow": "wrap"}),
    "int32": (["int32 int32"], {"overflow": "wrap"}),
    "int64": (["int64 int64"], {"overflow": "wrap"}),
    "float32": (["float32 float16", "float32 int8", "bfloat16 float8_e5m2"], {}),
    "float64": (["float64 float64", "int32 float32"], {}),
    "bfloat16": (
        ["bfloat16 bfloat16", "float8_e4m3fn float4_e2m1fn", "bfloat16 float8_e4m3fn"],
        {},
    ),
    "bits": (["bits bits"], {}),
}
# Ragged on every axis, deep enough for several slabs, and large enough for threads.
_SHAPES = ((9, 150, 131), (37, 203, 330), (11, 21, 4200))
_SCANNED_SHAPES = ((97, 150, 131), (101, 99, 4204))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernel", default="", metavar="NAME", help="only kernels whose name contains this"
    )


def _values(rng: np.random.Generator, name: str, shape: tuple[int, int]) -> Array:
    """Floats are small whole numbers, so that their sums are exact in any order."""
    format = formats.BY_NAME[name]
    if format.is_float:
        return rng.integers(-4, 5, shape).astype(np.float32).astype(name)
    low, high = Range.of_format(format)
    values = rng.integers(low, high, shape, formats.integer(format.itemsize, low < 0).dtype, True)
    values[0], values[:, 0], values[-1] = low, low, high
    return values.view(format.dtype)


def _cases(kernel: CpuKernel) -> Iterator[tuple[Array, Any, dict[str, Any]]]:
    rng, family = np.random.default_rng(0), kernel.name.split("_")[1]
    if kernel.method == "popcount":
        for (m, n, k), (low, high) in itertools.product(_SCANNED_SHAPES, [(0, 2), (-1, 2), (0, 3)]):
            a, b = (rng.integers(low, high, shape, np.int8) for shape in ((m, k), (k, n)))
            yield from ((a, right, {}) for right in (b, np.asfortranarray(b)))
        return
    pairs, options = _FAMILIES[family]
    narrow = kernel.method == "winograd" or kernel.dot.b_values
    for pair in filter(_can_be_made, pairs):
        for m, n, k in _SCANNED_SHAPES if narrow else _SHAPES:
            a, b = map(_values, (rng, rng), pair.split(), ((m, k), (k, n)))
            if narrow:  # bool is narrow on any CPU, without a scan
                a, b = (x >> 2 if catalog.gains_from_narrow_bytes() else x > 0 for x in (a, b))
            b = np.asfortranarray(b) if kernel.method == "dots" else b
            yield a, lg.pack(b) if kernel.method == "stream" else b, options
        if kernel.method == "tiled":  # three rows are too few for a scan
            packed = lg.pack(np.asfortranarray(b))
            yield from ((rows, packed, options) for rows in ([a] if narrow else [a, a[:3]]))
    if family == "int8":
        stage = lg.Requantize(rng.uniform(1e-5, 1e-4, n), zero=3)
        zeros = {"a_zero": 120, "b_zero": 0 if kernel.method == "winograd" else b[1]}
        right = lg.pack(b) if kernel.method == "stream" else b
        yield a, right, zeros | {"bias": b[2], "output": stage}
        if kernel.method == "tiled":
            yield from ((rows, lg.pack(b >> 6), {}) for rows in (a, a[:1]))


def _can_be_made(pair: str) -> bool:
    return all(formats.BY_NAME[name].is_named for name in pair.split() if "float" in name)


def _failures(kernel: CpuKernel) -> Iterator[str]:
    for a, b, options in _cases(kernel):
        plan = lg.plan(a, b, kernel=kernel, **options)
        actual, expected = plan(a, b), reference.matmul(a, b, **options)
        if len(wrong := np.argwhere(actual != expected)):
            first = tuple(wrong[0].tolist())
            yield (
                f"{plan.problem} with {sorted(options)}: {len(wrong)} of {actual.size} wrong; "
                f"at {first}, got {actual[first]} for {expected[first]}"
            )


def run(arguments: argparse.Namespace) -> int:
    kernels = [k for k in lg.kernels() if isinstance(k, CpuKernel) and arguments.kernel in k.name]
    if not kernels:
        raise ValueError(f"no kernel's name contains {arguments.kernel!r}")
    if importlib.util.find_spec("ml_dtypes"):
        importlib.import_module("ml_dtypes")
    unchecked = [kernel for kernel in kernels if next(_cases(kernel), None) is None]
    kernels = [kernel for kernel in kernels if kernel not in unchecked]
    print(info.report(), end="\n\n", flush=True)  # first, in case a kernel crashes
    start, failed = time.perf_counter(), 0
    with tqdm(kernels, unit="kernel", leave=False, disable=None) as progress:
        for kernel in progress:
            progress.set_description(kernel.name)
            failures = list(_failures(kernel))
            progress.write(
                f"{'FAILED' if failures else 'ok':8}{kernel}"
                + "".join(f"\n  {x}" for x in failures)
            )
            failed += bool(failures)
    for kernel in unchecked:
        print(f"{'skipped':8}{kernel}: install ml_dtypes, which has its types")
    passed, seconds = len(kernels) - failed, time.perf_counter() - start
    print(f"\n{passed} kernels right, {failed} wrong, in {seconds:.0f} s")
    return int(bool(failed))
