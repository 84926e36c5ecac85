"""AVX-512's bfloat16 dot product: Xeon since Cooper Lake, AMD since Zen 4."""

from dataclasses import replace

from lowgemm.cpu import host
from lowgemm.cpu.codegen import Function, Value
from lowgemm.cpu.codegen.values import BFLOAT
from lowgemm.cpu.isa import arithmetic, avx512vnni
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import F32


class Vdpbf16ps(arithmetic.BrainFloats):
    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return f.call(name, F32, acc, a.view(BFLOAT), b.view(BFLOAT), lanes=self.lanes)


# On Intel's CPUs it takes several micro-operations, so it saves memory traffic and no time.
_CYCLES = 0.5 if host.has_spare_vector_pipes() else 1.0

ISA = Isa(
    "avx512bf16",
    replace(avx512vnni.ISA.target, features=(*avx512vnni.FEATURES, "avx512bf16")),
    dots=(Vdpbf16ps(lanes=16, rows=6, vectors=4, cycles=_CYCLES),),
)
