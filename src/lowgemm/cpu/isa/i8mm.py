"""Arm's int8 matrix multiply: Neoverse V1 and N2 on, Graviton 3, and Apple's M2 on."""

from dataclasses import replace

from lowgemm.cpu.codegen import Function, Value, shuffles
from lowgemm.cpu.isa import arithmetic, dotprod
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import I32, I64


class Smmla(arithmetic.Bytes):
    """2 x 8 bytes times 8 x 2. An accumulator is r0c0 r0c1 r1c0 r1c1 | r0c2 r0c3 r1c2 r1c3."""

    group = 8
    rows_together = 2
    tiled_only = True  # for one row at a time, `sdot` is as fast

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        pairs = zip(
            shuffles.split(acc, 4), shuffles.split(a, 16), shuffles.split(b, 16), strict=True
        )
        return shuffles.concat([dotprod.by_sign(f, "mmla", *operands) for operands in pairs])

    def for_rows(self, sums: Value) -> Value:
        return sums.view(I64).shuffle([0, 0, 1, 1]).view(I32)

    def rows_of(self, acc: Value) -> list[Value]:
        return [acc.view(I64).shuffle([row, row + 2]).view(I32) for row in (0, 1)]


ISA = Isa(
    "i8mm",
    replace(dotprod.ISA.target, features=(*dotprod.ISA.target.features, "i8mm")),
    dots=(Smmla(lanes=4, rows=8, vectors=3, cycles=0.5, by_lane=True),),
)
