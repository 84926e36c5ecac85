"""Check every kernel that this machine can run against the NumPy reference."""

from __future__ import annotations

import argparse
import importlib.util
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
from lowgemm.model.formats import Array

# For each family: operand types that need it, and the options under which it may run.
_FAMILIES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "int8": (["int8 int8", "uint8 int8", "uint8 uint8"], {}),
    "int7": (["int8 int8", "uint8 uint8"], {}),
    "int16": (["int16 int16"], {}),
    "int16wrap": (["int16 int16"], {"dtype": np.int32, "overflow": "wrap"}),
    "int32": (["int32 int32"], {"overflow": "wrap"}),
    "int64": (["int64 int64"], {"overflow": "wrap"}),
    "float32": (["float32 float16"], {}),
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
    if "float" in name:
        return rng.integers(-30, 30, shape).astype(name)
    limits = np.iinfo(name)
    values = rng.integers(limits.min, limits.max, shape, np.dtype(name), endpoint=True)
    values[0], values[:, 0], values[-1] = limits.min, limits.min, limits.max
    return values


def _cases(kernel: CpuKernel) -> Iterator[tuple[Array, Any, dict[str, Any]]]:
    family = kernel.dot.name.partition("_")[0]
    rng, (pairs, options) = np.random.default_rng(0), _FAMILIES[family]
    if family == "float32" and importlib.util.find_spec("ml_dtypes"):
        importlib.import_module("ml_dtypes")
        pairs = ["bfloat16 bfloat16", *pairs]
    narrow = kernel.method == "winograd" or kernel.dot.b_values
    for pair in pairs:
        for m, n, k in _SCANNED_SHAPES if narrow else _SHAPES:
            a, b = map(_values, (rng, rng), pair.split(), ((m, k), (k, n)))
            if narrow:  # bool is narrow on any CPU, without a scan
                a, b = (x >> 2 if catalog.gains_from_narrow_bytes() else x > 0 for x in (a, b))
            b = np.asfortranarray(b) if kernel.method == "dots" else b
            yield a, lg.pack(b) if kernel.method == "stream" else b, options
    if family == "int8":
        stage = lg.Requantize(rng.uniform(1e-5, 1e-4, n), zero=3)
        zeros = {"a_zero": 120, "b_zero": 0 if kernel.method == "winograd" else b[1]}
        right = lg.pack(b) if kernel.method == "stream" else b
        yield a, right, zeros | {"bias": b[2], "output": stage}
    if kernel.method == "tiled":
        yield a, lg.pack(np.asfortranarray(b)), options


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
    passed, seconds = len(kernels) - failed, time.perf_counter() - start
    print(f"\n{passed} kernels right, {failed} wrong, in {seconds:.0f} s")
    return int(bool(failed))
