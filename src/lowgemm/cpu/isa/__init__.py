"""The instruction sets, one file each, and which of them this process may use."""

import functools
import os

from lowgemm.cpu.isa import avx2, avx512vnni, portable
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.cpu.runtime.compiler import host_features
from lowgemm.model.problem import DType

ALL = (avx512vnni.ISA, avx2.ISA, portable.ISA)  # fastest first


@functools.cache
def usable() -> tuple[Isa, ...]:
    """Those that the CPU has and `LOWGEMM_ISA` allows, fastest first."""
    runnable = [isa for isa in ALL if host_features().issuperset(isa.target.features)]
    cap = os.environ.get("LOWGEMM_ISA")
    if not cap:
        return tuple(runnable)
    for ceiling in runnable:
        if ceiling.name == cap:
            allowed = set(ceiling.target.features)
            return tuple(isa for isa in runnable if allowed.issuperset(isa.target.features))
    known = any(isa.name == cap for isa in ALL)
    cause = "needs instructions that this CPU lacks" if known else "is not a known instruction set"
    raise ValueError(f"LOWGEMM_ISA={cap!r} {cause}; choose from {', '.join(map(str, runnable))}")


@functools.cache
def packer(values: DType) -> tuple[Isa, Dot]:
    """The dot whose panels a packed matrix of such values is laid out for."""
    return next((isa, dot) for isa in usable() for dot in isa.dots if values in dot.takes)
