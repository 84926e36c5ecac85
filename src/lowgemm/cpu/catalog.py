"""The built-in kernels: every method, on every dot of every usable instruction set."""

from __future__ import annotations

import functools

from lowgemm.cpu import host, isa
from lowgemm.cpu.attention.method import Attending
from lowgemm.cpu.methods.base import CpuKernel
from lowgemm.cpu.methods.centred_stream import CentredStreaming
from lowgemm.cpu.methods.depthwise import Depthwise
from lowgemm.cpu.methods.dots import DotProducts
from lowgemm.cpu.methods.implicit import Implicit
from lowgemm.cpu.methods.popcount import Popcount
from lowgemm.cpu.methods.split_stream import SplitStreaming
from lowgemm.cpu.methods.stream import Streaming
from lowgemm.cpu.methods.sweep import Sweeping
from lowgemm.cpu.methods.tiled import Tiled
from lowgemm.cpu.methods.winograd import Winograd
from lowgemm.cpu.methods.winograd_stream import PairedStreaming

METHODS = (
    Sweeping,
    DotProducts,
    Tiled,
    Winograd,
    Popcount,
    Streaming,
    PairedStreaming,
    CentredStreaming,
    SplitStreaming,
    Implicit,
    Depthwise,
    Attending,
)


@functools.cache
def kernels() -> tuple[CpuKernel, ...]:
    return tuple(
        method(instruction_set, dot)
        for instruction_set in isa.usable()
        for dot in instruction_set.dots
        for method in METHODS
        if method.suits(instruction_set, dot)
    )


@functools.cache
def gains_from_narrow_bytes() -> bool:
    """Whether scanning 8-bit operands can lead to a faster kernel here."""
    if any(isinstance(x, Popcount) for x in kernels()):
        return True
    return host.has_spare_vector_pipes() and any(isinstance(x, Winograd) for x in kernels())
