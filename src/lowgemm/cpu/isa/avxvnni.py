"""VNNI on 256-bit registers: Intel's desktop and laptop CPUs since Alder Lake."""

from dataclasses import replace

from lowgemm.cpu.isa import avx2
from lowgemm.cpu.isa.avx512vnni import Vpdpbusd, Words, WrappingWords
from lowgemm.cpu.isa.base import Isa

ISA = Isa(
    "avxvnni",
    replace(avx2.ISA.target, features=(*avx2.FEATURES, "avxvnni")),
    dots=(
        Vpdpbusd(lanes=8, rows=6, vectors=2, cycles=0.5),
        Words(lanes=8, rows=2, vectors=2, cycles=1.1),
        WrappingWords(lanes=8, rows=6, vectors=2, cycles=0.5),
    ),
)
