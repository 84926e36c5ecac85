"""Plain vector IR, which LLVM compiles for the baseline of any CPU."""

from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.isa.arithmetic import Floats, Ints, Longs, WidenedBytes, Words, WrappingWords
from lowgemm.cpu.isa.base import Isa

ISA = Isa(
    "portable",
    Target(),
    dots=(
        WidenedBytes(lanes=4, rows=4, vectors=2, cycles=0.9),
        Words(lanes=4, rows=2, vectors=2, cycles=2),
        WrappingWords(lanes=4, rows=4, vectors=2, cycles=0.9),
        Ints(lanes=2, rows=4, vectors=2, cycles=2.5),
        Longs(lanes=2, rows=4, vectors=2, cycles=2.6),
        Floats(lanes=4, rows=4, vectors=2, cycles=0.8),
    ),
)
