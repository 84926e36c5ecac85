"""Arm's bfloat16 dot product: Neoverse V1 and N2 on, Graviton 3, and Apple's M2 on."""

from dataclasses import replace

from lowgemm.cpu.codegen import Function, Value
from lowgemm.cpu.codegen.values import BFLOAT
from lowgemm.cpu.isa import arithmetic, i8mm
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import F32


class Bfdot(arithmetic.BrainFloats):
    """Its sums round to odd, where all others round to nearest."""

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
        return f.call(name, F32, acc, a.view(BFLOAT), b.view(BFLOAT), lanes=self.lanes)


ISA = Isa(
    "bfdot",
    replace(i8mm.ISA.target, features=(*i8mm.ISA.target.features, "bf16")),
    # LLVM does not select the form that takes a lane, so A is broadcast from memory.
    dots=(Bfdot(lanes=4, rows=6, vectors=3, cycles=0.5),),
)
