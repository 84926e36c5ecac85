"""Plain vector IR, which LLVM compiles for the baseline of any CPU."""

from lowgemm.cpu.codegen import Target
from lowgemm.cpu.isa.arithmetic import (
    Differences,
    Doubles,
    Floats,
    Ints,
    Longs,
    WidenedBytes,
    Words,
    WrappingWords,
)
from lowgemm.cpu.isa.base import Isa

_TARGET = Target()
_PAIRS = 0.9 if _TARGET.architecture == "x86_64" else 2.5  # only x86 has one instruction for it

ISA = Isa(
    "portable",
    _TARGET,
    dots=(
        WidenedBytes(lanes=4, rows=4, vectors=2, cycles=_PAIRS),
        Words(lanes=4, rows=2, vectors=2, cycles=2.2 * _PAIRS),
        WrappingWords(lanes=4, rows=4, vectors=2, cycles=_PAIRS),
        Ints(lanes=2, rows=4, vectors=2, cycles=2.5),
        Longs(lanes=2, rows=4, vectors=2, cycles=2.6),
        Floats(lanes=4, rows=4, vectors=2, cycles=0.8),
        Differences(lanes=4, rows=2, vectors=2, cycles=5.0, held_groups=2),
        Doubles(lanes=2, rows=4, vectors=2, cycles=0.8),
    ),
)
