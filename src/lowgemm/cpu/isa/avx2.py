"""AVX2: Intel since Haswell, AMD since Zen."""

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import I32, Value
from lowgemm.cpu.isa.base import Isa, WidenedByteDot


class Vpmaddwd(WidenedByteDot):
    """`vpmaddubsw` would take bytes as they are, but it saturates each pair at 16 bits."""

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return acc + f.call("llvm.x86.avx2.pmadd.wd", I32, a, b, lanes=self.lanes)


FEATURES = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")

ISA = Isa(
    "avx2",
    Target("x86_64", FEATURES, vector_bytes=32, maskable_bytes=4),
    # 12 accumulators, 2 vectors of B, a broadcast of A and a product take all 16 registers.
    dots=(Vpmaddwd(lanes=8, rows=6, vectors=2, cycles=0.55),),
)
