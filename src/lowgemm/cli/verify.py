"""Check every kernel that this machine can run against the NumPy reference."""

from __future__ import annotations

import argparse
import importlib.util
import time
from collections.abc import Iterator

import numpy as np

import lowgemm as lg
from lowgemm.cli import info
from lowgemm.cli.trials import can_be_made, trials_for
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.model.bars import Bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernel", default="", metavar="NAME", help="only kernels whose name contains this"
    )


def _failures(kernel: CpuKernel) -> Iterator[str]:
    for plan, arrays, expected, error in trials_for(kernel):
        actual = plan(*arrays)
        is_right = abs(actual - expected) <= error if error else actual == expected
        if len(wrong := np.argwhere(~is_right)):
            first = tuple(wrong[0].tolist())
            yield (
                f"{plan.problem}: {len(wrong)} of {actual.size} wrong; "
                f"at {first}, got {actual[first]} for {expected[first]}"
            )


def run(arguments: argparse.Namespace) -> int:
    kernels = [k for k in lg.kernels() if isinstance(k, CpuKernel) and arguments.kernel in k.name]
    if not kernels:
        raise ValueError(f"no kernel's name contains {arguments.kernel!r}")
    if importlib.util.find_spec("ml_dtypes"):
        importlib.import_module("ml_dtypes")
    unchecked = [kernel for kernel in kernels if not can_be_made(kernel.dot.name)]
    kernels = [kernel for kernel in kernels if kernel not in unchecked]
    print(info.report(), end="\n\n", flush=True)  # first, in case a kernel crashes
    start, failed = time.perf_counter(), 0
    with Bar(kernels, unit="kernel", leave=False, disable=None) as progress:
        for kernel in progress:
            progress.set_description(kernel.name)
            failures = list(_failures(kernel))
            progress.write("\n  ".join([f"{'FAILED' if failures else 'ok':8}{kernel}", *failures]))
            failed += bool(failures)
    for kernel in unchecked:
        print(f"{'skipped':8}{kernel}: install ml_dtypes, which has its types")
    passed, seconds = len(kernels) - failed, time.perf_counter() - start
    print(f"\n{passed} kernels right, {failed} wrong, in {seconds:.0f} s")
    return int(bool(failed))
