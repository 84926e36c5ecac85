"""AVX-512's population count: Intel since Ice Lake, AMD since Zen 4."""

from dataclasses import replace

from lowgemm.cpu.isa import arithmetic, avx512vnni
from lowgemm.cpu.isa.base import Isa

# Logic, a count and an add take three of four pipes. Two planes leave room for five rows.
_BYTES = avx512vnni.Vpdpbusd(lanes=16, rows=5, vectors=4, cycles=0.5)

ISA = Isa(
    "avx512popcnt",
    replace(avx512vnni.ISA.target, features=(*avx512vnni.FEATURES, "avx512vpopcntdq")),
    dots=(arithmetic.Differences(lanes=16, rows=6, vectors=4, cycles=0.8, for_bytes=_BYTES),),
)
