"""The instruction sets, one file each, and which of them this process may use."""

import functools
import os

from lowgemm.cpu import host
from lowgemm.cpu.isa import (
    amx,
    avx2,
    avx512,
    avx512bf16,
    avx512popcnt,
    avx512vnni,
    avxvnni,
    bfdot,
    dotprod,
    i8mm,
    neon,
    portable,
)
from lowgemm.cpu.isa.base import Dot, Isa
from lowgemm.model.formats import BYTE_SAFE, I7, I8, Format

# Fastest first, within each architecture.
_X86 = (amx, avx512bf16, avx512popcnt, avx512vnni, avx512, avxvnni, avx2)
ALL = tuple(x.ISA for x in (*_X86, bfdot, i8mm, dotprod, neon, portable))


def _allowed() -> list[Isa]:
    """Those that the CPU has and `LOWGEMM_ISA` does not rule out."""
    runnable = [isa for isa in ALL if host.features().issuperset(isa.target.features)]
    cap = os.environ.get("LOWGEMM_ISA")
    if not cap:
        return runnable
    for ceiling in runnable:
        if ceiling.name == cap:
            return [x for x in runnable if set(x.target.features) <= set(ceiling.target.features)]
    known = any(isa.name == cap for isa in ALL)
    cause = "needs instructions that this CPU lacks" if known else "is not a known instruction set"
    raise ValueError(f"LOWGEMM_ISA={cap!r} {cause}; choose from {', '.join(map(str, runnable))}")


@functools.cache
def refusals() -> dict[Isa, str | None]:
    """For each allowed set, fastest first: why it cannot be used after all, or None."""
    return {isa: isa.refusal() for isa in _allowed()}


@functools.cache
def usable() -> tuple[Isa, ...]:
    """Fastest first. Every choice of instructions starts here, so all of them fall back alike."""
    return tuple(isa for isa, refusal in refusals().items() if not refusal)


def best() -> Isa:
    """For bytes, and for all work that has no instruction of its own."""
    return packer(I8)[0]


@functools.cache
def packer(values: Format) -> tuple[Isa, Dot]:
    """The dot whose panels a packed matrix of such values is laid out for."""
    # A dot for such values alone comes before the one for all bytes.
    if values in (I7, *BYTE_SAFE):
        own = best()
        return own, next((dot for dot in own.dots if dot.b_values), packer(I8)[1])
    return next((isa, dot) for isa in usable() for dot in isa.dots if values in dot.takes)


def gains_from_small_sums() -> bool:
    return packer(I7)[1] is not packer(I8)[1]
