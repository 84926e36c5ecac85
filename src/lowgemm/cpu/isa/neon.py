"""AArch64's baseline: Cortex-A53 and A72, and the Raspberry Pi 3 and 4."""

from lowgemm.cpu.codegen import Function, Target, Value, shuffles
from lowgemm.cpu.isa import arithmetic
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import I16, I32, I64, Format


class Smlal(arithmetic.Bytes):
    """Bytes widened to 16 bits. Multiplying them as they are, into 16 bits, would overflow at
    the second -128 * -128."""

    group = 1
    registers = 2
    span = 32  # one panel's row would be only half a register

    def factor(self, format: Format) -> Format:
        return I16

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return acc + a.to(I32) * b.to(I32)


class Sadalp(arithmetic.Pairs):
    """int16 products, added in pairs straight into int64."""

    name, takes, leaves = arithmetic.Words.name, arithmetic.Words.takes, arithmetic.Words.leaves
    sums = I64
    registers = 2

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        products = shuffles.split(a.to(I32) * b.to(I32), 4)
        name = "llvm.aarch64.neon.saddlp.v2i64.v4i32"
        return acc + shuffles.concat([f.call(name, I64, x, lanes=2) for x in products])


ISA = Isa(
    "neon",
    Target("aarch64", ("neon",), registers=32),
    dots=(
        Smlal(lanes=8, rows=8, vectors=1, cycles=1.0, by_lane=True),
        Sadalp(lanes=4, rows=4, vectors=2, cycles=2.0),
        arithmetic.Ints(lanes=2, rows=4, vectors=4, cycles=0.8),
        arithmetic.Floats(lanes=4, rows=8, vectors=3, cycles=0.5, by_lane=True),
        arithmetic.Differences(lanes=4, rows=6, vectors=3, cycles=2.0),
        arithmetic.Doubles(lanes=2, rows=6, vectors=4, cycles=0.5, by_lane=True),
    ),
)
