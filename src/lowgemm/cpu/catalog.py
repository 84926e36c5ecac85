"""The built-in kernels: every method, on every dot of every usable instruction set."""

from __future__ import annotations

import functools

from lowgemm.cpu import isa
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.kernels.dots import DotProducts
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.cpu.kernels.sweep import Sweeping
from lowgemm.cpu.kernels.tiled import Tiled
from lowgemm.model.problem import DType

_METHODS = (Sweeping, DotProducts, Tiled)


@functools.cache
def kernels() -> tuple[CpuKernel, ...]:
    return tuple(
        method(instruction_set, dot, owns_packed=_first_named(dot.name) is dot)
        for instruction_set in isa.usable()
        for dot in instruction_set.dots
        for method in _METHODS
    )


def _first_named(name: str) -> Dot:
    return next(dot for each in isa.usable() for dot in each.dots if dot.name == name)


def packer(dtype: DType) -> tuple[Isa, Dot]:
    """The dot whose panels a packed matrix of this type is laid out for."""
    return next((each, dot) for each in isa.usable() for dot in each.dots if dot.accepts(dtype))
