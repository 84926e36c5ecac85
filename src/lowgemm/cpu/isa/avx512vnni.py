"""AVX-512 VNNI: Intel since Cascade Lake, AMD since Zen 4."""

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import I8, I32, U8, DType, Value
from lowgemm.cpu.isa import avx2
from lowgemm.cpu.isa.base import ByteDot, Isa


class Vpdpbusd(ByteDot):
    """Multiplies unsigned bytes by signed ones."""

    group = 4

    def partner(self, factor: DType) -> DType:
        return U8 if factor == I8 else I8

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        unsigned, signed = (a, b) if a.dtype == U8 else (b, a)
        name = f"llvm.x86.avx512.vpdpbusd.{8 * acc.nbytes}"
        return f.call(name, I32, acc, unsigned, signed, lanes=self.lanes)


FEATURES = (*avx2.FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISA = Isa(
    "avx512vnni",
    Target("x86_64", FEATURES, vector_bytes=64, registers=32, maskable_bytes=1),
    # 24 accumulators, 4 vectors of B and a broadcast of A take 29 of the 32 registers.
    dots=(Vpdpbusd(lanes=16, rows=6, vectors=4, cycles=0.5),),
)
