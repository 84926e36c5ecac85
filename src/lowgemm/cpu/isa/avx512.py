"""AVX-512 without VNNI: Skylake servers. It is AVX2's arithmetic at twice the width."""

from lowgemm.cpu.codegen import Target
from lowgemm.cpu.isa import arithmetic, avx2
from lowgemm.cpu.isa.base import Isa

FEATURES = (*avx2.FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl")

ISA = Isa(
    "avx512",
    Target("x86_64", FEATURES, vector_bytes=64, registers=32, maskable_bytes=1),
    dots=(
        # 24 accumulators, 4 vectors of B, a broadcast of A and a product take 30 registers of 32.
        avx2.Bytes(lanes=16, rows=6, vectors=4, cycles=0.8),
        avx2.Words(lanes=16, rows=3, vectors=4, cycles=1.7),
        avx2.WrappingWords(lanes=16, rows=6, vectors=4, cycles=0.8),
        arithmetic.Ints(lanes=8, rows=6, vectors=4, cycles=0.55),
        arithmetic.Longs(lanes=8, rows=6, vectors=4, cycles=1.0),
        arithmetic.Floats(lanes=16, rows=6, vectors=4, cycles=0.5),
        arithmetic.Doubles(lanes=8, rows=6, vectors=4, cycles=0.5),
    ),
)
