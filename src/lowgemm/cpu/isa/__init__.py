"""The instruction sets, one file each, and which of them this process may use."""

import functools
import os

from lowgemm.cpu import host
from lowgemm.cpu.isa import amx, avx2, avx512, avx512vnni, avxvnni, dotprod, i8mm, neon, portable
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.model.problem import DType

# Fastest first, within each architecture.
ALL = tuple(x.ISA for x in (amx, avx512vnni, avx512, avxvnni, avx2, i8mm, dotprod, neon, portable))


@functools.cache
def _cap() -> str:
    return os.environ.get("LOWGEMM_ISA", "")


@functools.cache
def usable() -> tuple[Isa, ...]:
    """Those that the CPU has and `LOWGEMM_ISA` allows, fastest first."""
    runnable = [isa for isa in ALL if host.features().issuperset(isa.target.features)]
    if not _cap():
        return tuple(runnable)
    for ceiling in runnable:
        if ceiling.name == _cap():
            allowed = set(ceiling.target.features)
            return tuple(isa for isa in runnable if allowed.issuperset(isa.target.features))
    known = any(isa.name == _cap() for isa in ALL)
    cause = "needs instructions that this CPU lacks" if known else "is not a known instruction set"
    raise ValueError(f"LOWGEMM_ISA={_cap()!r} {cause}; choose from {', '.join(map(str, runnable))}")


def is_default(isa: Isa) -> bool:
    """One whose instructions have never executed has to be asked for."""
    return isa.has_run or isa.name == _cap()


def best() -> Isa:
    return next(filter(is_default, usable()))


@functools.cache
def packer(values: DType) -> tuple[Isa, Dot]:
    """The dot whose panels a packed matrix of such values is laid out for."""
    return next((isa, dot) for isa in usable() for dot in isa.dots if values in dot.takes)
