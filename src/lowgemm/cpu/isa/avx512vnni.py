"""AVX-512 VNNI: Intel since Cascade Lake, AMD since Zen 4."""

from dataclasses import replace

from lowgemm.cpu.codegen import Function, Value
from lowgemm.cpu.isa import arithmetic, avx512
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import I32, U32, U64


class Vpdpbusd(arithmetic.MixedBytes):
    def quads(self, f: Function, acc: Value, unsigned: Value, signed: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * acc.nbytes}"
        return f.call(name, I32, acc, unsigned, signed, lanes=acc.lanes)


class HalfWidth(Vpdpbusd):
    """Two lanes share each column, so that eight columns fill a vector."""

    name = "int8_half"
    group = 8
    tiled_only = True

    def for_rows(self, sums: Value) -> Value:
        return sums.to(U32).to(U64).view(I32)

    def rows_of(self, acc: Value) -> list[Value]:
        return [(acc.view(U64) + (acc.view(U64) >> 32)).to(I32)]


class Vpdpwssd(arithmetic.Pairs):
    def pairs(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return f.call(
            f"llvm.x86.avx512.vpdpwssd.{8 * acc.nbytes}", I32, acc, a, b, lanes=self.lanes
        )


class Words(Vpdpwssd, arithmetic.Words): ...


class WrappingWords(Vpdpwssd, arithmetic.WrappingWords): ...


FEATURES = (*avx512.FEATURES, "avx512vnni")

ISA = Isa(
    "avx512vnni",
    replace(avx512.ISA.target, features=FEATURES),
    dots=(
        Vpdpbusd(lanes=16, rows=6, vectors=4, cycles=0.5),
        HalfWidth(lanes=8, rows=8, vectors=3, cycles=0.52),
        Words(lanes=16, rows=3, vectors=4, cycles=1.05),
        WrappingWords(lanes=16, rows=6, vectors=4, cycles=0.5),
    ),
)
