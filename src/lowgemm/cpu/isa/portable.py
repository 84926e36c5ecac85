"""Plain vector IR, which LLVM compiles for the baseline of any CPU."""

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import I32, Value
from lowgemm.cpu.isa.base import Isa, WidenedByteDot


class PairedProducts(WidenedByteDot):
    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        products, lanes = a.to(I32) * b.to(I32), range(a.lanes)
        return acc + (products.shuffle(lanes[::2]) + products.shuffle(lanes[1::2]))


ISA = Isa("portable", Target(), dots=(PairedProducts(lanes=4, rows=4, vectors=2, cycles=0.7),))
