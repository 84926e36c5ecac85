"""The built-in kernels: every method, on every dot of every usable instruction set."""

from __future__ import annotations

import functools

from lowgemm.cpu import isa
from lowgemm.cpu.kernels.dots import DotProducts
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.sweep import Sweeping
from lowgemm.cpu.kernels.tiled import Tiled

_METHODS = (Sweeping, DotProducts, Tiled)


@functools.cache
def kernels() -> tuple[CpuKernel, ...]:
    return tuple(
        method(instruction_set, dot)
        for instruction_set in isa.usable()
        for dot in instruction_set.dots
        for method in _METHODS
        if method is Tiled or not dot.tiled_only
    )
