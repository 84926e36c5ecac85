"""Show this machine, its kernels and lowgemm's settings."""

from __future__ import annotations

import argparse
import platform

import llvmlite
import numpy as np

import lowgemm as lg
from lowgemm.cpu import host, isa
from lowgemm.cpu.codegen import cache, compiler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def report() -> str:
    python = f"Python {platform.python_version()}, NumPy {np.__version__}"
    caches = host.caches()
    rows = {
        "lowgemm": f"{lg.__version__} on {python}, llvmlite {llvmlite.__version__}",
        "system": platform.platform(),
        "cpu": f"{compiler.host_cpu()}, L1 {caches.l1 >> 10} KB, L2 {caches.l2 >> 10} KB",
        "threads": lg.get_num_threads(),
        "cache": cache.directory(),
        "methods": ", ".join(dict.fromkeys(kernel.method for kernel in lg.kernels())),
    }
    for each, refusal in isa.refusals().items():
        tiles = ", ".join(f"{dot.name} {dot.rows}x{dot.columns}" for dot in each.dots)
        rows[f"isa {each}"] = f"not used: {refusal}" if refusal else tiles
    return "\n".join(f"{name:18}{value}" for name, value in rows.items())


def run(arguments: argparse.Namespace) -> int:
    print(report())
    return 0
