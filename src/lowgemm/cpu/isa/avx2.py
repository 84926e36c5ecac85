"""AVX2: Intel since Haswell, AMD since Zen."""

import functools

from lowgemm.cpu.codegen import Function, Target, Value
from lowgemm.cpu.codegen.values import call
from lowgemm.cpu.isa import arithmetic
from lowgemm.cpu.isa.base import Isa
from lowgemm.model.formats import I8, I16, I32
from lowgemm.model.ranges import SEVEN_BITS


class Vpmaddwd(arithmetic.Pairs):
    def pairs(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
        return acc + f.call(name, I32, a, b, lanes=self.lanes)


class Bytes(Vpmaddwd, arithmetic.WidenedBytes):
    """`vpmaddubsw` would take bytes as they are, but it saturates each pair at 16 bits."""


class Vpmaddubsw(arithmetic.MixedBytes):
    """Bytes as they are, for a B so small that no pair can saturate: 2 * 255 * 64 < 2**15."""

    name = "int7"
    tiled_only = True
    b_values = SEVEN_BITS

    def quads(self, f: Function, acc: Value, unsigned: Value, signed: Value) -> Value:
        return acc + self.widened(f, self.narrow_step(f, unsigned, signed))

    def narrow_step(self, f: Function, unsigned: Value, signed: Value) -> Value:
        return f.call("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, signed, lanes=16)

    def widened(self, f: Function, narrow: Value) -> Value:
        return f.call("llvm.x86.avx2.pmadd.wd", I32, narrow, narrow.like(1), lanes=8)


class Differences(arithmetic.Differences):
    registers = 2  # with its share of the tables and temporaries

    def count(self, acc: Value, *words: Value) -> Value:
        """Bytes are counted by table, and added up before they are widened."""
        counts = functools.reduce(Value.__add__, (x.view(I8).intrinsic("ctpop") for x in words))
        pairs = call(acc.builder, "llvm.x86.avx2.pmadd.ub.sw", I16, [counts, counts.like(1)], 16)
        return acc + call(acc.builder, "llvm.x86.avx2.pmadd.wd", I32, [pairs, pairs.like(1)], 8)


class Words(Vpmaddwd, arithmetic.Words): ...


class WrappingWords(Vpmaddwd, arithmetic.WrappingWords): ...


FEATURES = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_BYTES = Vpmaddubsw(lanes=8, rows=1, vectors=2, cycles=0.95)

ISA = Isa(
    "avx2",
    Target("x86_64", FEATURES, vector_bytes=32, maskable_bytes=4),
    dots=(
        # 12 accumulators, 2 vectors of B, a broadcast of A and a product take all 16 registers.
        Bytes(lanes=8, rows=6, vectors=2, cycles=0.55),
        Vpmaddubsw(lanes=8, rows=4, vectors=2, cycles=0.95),
        Words(lanes=8, rows=2, vectors=2, cycles=1.3),
        WrappingWords(lanes=8, rows=6, vectors=2, cycles=0.55),
        arithmetic.Ints(lanes=4, rows=6, vectors=2, cycles=0.6),
        arithmetic.Longs(lanes=4, rows=3, vectors=2, cycles=2.2, held_groups=2),
        arithmetic.Floats(lanes=8, rows=6, vectors=2, cycles=0.5),
        arithmetic.Doubles(lanes=4, rows=6, vectors=2, cycles=0.5),
        Differences(lanes=8, rows=3, vectors=2, cycles=2.6, held_groups=1, for_bytes=_BYTES),
    ),
)
