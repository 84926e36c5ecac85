"""The arithmetic of each family of types. An instruction set fills in only its instruction."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

from lowgemm.cpu.codegen import Function, Value, shuffles
from lowgemm.cpu.isa.base import Dot
from lowgemm.model.formats import (
    BF16,
    BITS,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    SUB_BYTE,
    TINY_FLOATS,
    U8,
    Format,
)


class Bytes(Dot):
    """8-bit factors of either signedness, summed in int32."""

    name = "int8"
    takes: ClassVar[tuple[Format, ...]] = (BOOL, I8, U8)
    line_sums = I32
    exact_depth = 1 << 15  # 255 * 255 times this fits int32

    def factor(self, format: Format) -> Format:
        return I8 if format == BOOL else format

    def add_up(self, f: Function, line_sums: Value, values: Value) -> Value:
        ones = f.constant(1, self.partner(values.format), values.lanes)
        return self.rows_of(self.multiply(f, self.for_rows(line_sums), ones, values))[0]


class MixedBytes(Bytes):
    """Built on a multiply-add of four unsigned bytes by four signed ones."""

    group = 4

    def partner(self, factor: Format) -> Format:
        return U8 if factor == I8 else I8

    @abc.abstractmethod
    def quads(self, f: Function, acc: Value, unsigned: Value, signed: Value) -> Value: ...

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return self.quads(f, acc, b, a) if b.format == U8 else self.quads(f, acc, a, b)


class Pairs(Dot):
    """Built on a multiply-add of adjacent pairs of int16 into int32."""

    group = 2

    def factor(self, format: Format) -> Format:
        return I16

    def pairs(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        products, lanes = a.to(I32) * b.to(I32), range(a.lanes)
        return acc + (products.shuffle(lanes[::2]) + products.shuffle(lanes[1::2]))

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return self.pairs(f, acc, a, b)


class WidenedBytes(Pairs, Bytes):
    """Bytes widened to 16 bits first, where nothing can saturate."""


class WrappingWords(Pairs):
    """int16 factors, for results of 32 bits or fewer."""

    name = "int16wrap"
    takes = (*Bytes.takes, I16)
    leaves = Bytes.takes


class Words(Pairs):
    """int16 factors, exact to int64: A's low and high bytes each have an int32 accumulator."""

    name = "int16"
    takes = WrappingWords.takes
    leaves = Bytes.takes
    sums = I64
    registers = 2
    max_steps = 128  # of 2 * 255 * 32768 each, which just fits int32

    def zero(self, f: Function) -> Value:
        return f.constant(0, I32, 2 * self.lanes)

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        low, high = shuffles.split(acc, self.lanes)
        return shuffles.concat([self.pairs(f, low, a & 255, b), self.pairs(f, high, a >> 8, b)])

    def finish(self, acc: Value) -> Value:
        low, high = shuffles.split(acc, self.lanes)
        return low.to(I64) + (high.to(I64) << 8)


class Longs(Dot):
    """Any integers, modulo 2**64."""

    name = "int64"
    takes: ClassVar[tuple[Format, ...]] = (*Words.takes, I32, I64)
    leaves: ClassVar[tuple[Format, ...]] = (*Words.takes, I32)
    group = 1
    sums = I64

    def factor(self, format: Format) -> Format:
        return I64

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return acc + a * b


class Ints(Longs):
    """int32 factors, for which every CPU has a widening multiply."""

    name = "int32"
    takes = Longs.leaves
    leaves = Words.takes

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return acc + a.to(I32).to(I64) * b.to(I32).to(I64)


class Floats(Dot):
    """float32 sums, fused where the target has the instruction."""

    name = "float32"
    takes: ClassVar[tuple[Format, ...]] = (*TINY_FLOATS, F16, BF16, F32)
    converts = (*INTEGERS, *SUB_BYTE)
    group = 1
    sums = F32

    def factor(self, format: Format) -> Format:
        return self.sums

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return a.intrinsic("fmuladd", b, acc)


class Doubles(Floats):
    name = "float64"
    takes = (*Floats.takes, F64)
    sums = F64


class BrainFloats(Dot):
    """Pairs of bfloat16, summed in float32. Subnormal factors and sums count as zero."""

    name = "bfloat16"
    takes = (*TINY_FLOATS, BF16)
    group = 2
    sums = F32

    def factor(self, format: Format) -> Format:
        return BF16


@dataclass(frozen=True)
class Differences(Dot):
    """Counts the bits in which two rows differ. `cycles` is for logic, a count and an add."""

    for_bytes: Dot | None = None  # with which the `popcount` method packs, if it is offered

    name = "bits"
    takes = (BITS,)
    group = 4
    line_sums = I32

    @property
    def needs_zeros(self) -> bool:
        return True

    def factor(self, format: Format) -> Format:
        return BITS

    def count(self, acc: Value, *words: Value) -> Value:
        return sum((x.view(I32).intrinsic("ctpop") for x in words), acc)

    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        return self.count(acc, a.view(I32) ^ b.view(I32))
