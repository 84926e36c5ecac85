"""Arm's dot product: Cortex-A55 and A76 on, Graviton 2, and Apple silicon."""

from dataclasses import replace

from lowgemm.cpu.codegen import Function, Value
from lowgemm.cpu.isa import arithmetic, neon
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import I8, I32


def by_sign(f: Function, operation: str, acc: Value, a: Value, b: Value) -> Value:
    name = f"llvm.aarch64.neon.{'s' if b.format == I8 else 'u'}{operation}.v4i32.v16i8"
    return f.call(name, I32, acc, a, b, lanes=4)


class Sdot(arithmetic.Bytes):
    """`sdot` or `udot`: both factors have one signedness."""

    group = 4

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return by_sign(f, "dot", acc, b, a)  # only the last operand can be a lane


_BYTES = Sdot(lanes=4, rows=3, vectors=3, cycles=0.5)

ISA = Isa(
    "dotprod",
    replace(neon.ISA.target, features=("neon", "dotprod")),
    # The 8x12x4 tile: 24 accumulators, 3 vectors of B and 2 of A take 29 of the 32 registers.
    dots=(
        Sdot(lanes=4, rows=8, vectors=3, cycles=0.5, by_lane=True),
        # LLVM adds up the counts of bytes with `udot`.
        arithmetic.Differences(lanes=4, rows=6, vectors=3, cycles=1.5, for_bytes=_BYTES),
    ),
)
