"""What an instruction set tells the kernel generator."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import I8, I16, I32, DType, Value


@dataclass(frozen=True)
class Dot(abc.ABC):
    """A vector multiply-add: each of `lanes` sums gains the products of `group` adjacent pairs."""

    lanes: int
    rows: int  # the register tile is `rows` x `vectors` accumulators
    vectors: int
    cycles: float  # per `multiply`, with the pipes full

    name: ClassVar[str]
    group: ClassVar[int]
    sums: ClassVar[DType] = I32

    @property
    def columns(self) -> int:
        """The width of the register tile, and so of a panel of B."""
        return self.vectors * self.lanes

    @property
    def elements(self) -> int:
        """How many elements of each factor one `multiply` takes."""
        return self.group * self.lanes

    @abc.abstractmethod
    def accepts(self, dtype: DType) -> bool:
        """Whether values of this type can be a factor."""

    @abc.abstractmethod
    def factor(self, dtype: DType) -> DType:
        """The type in which `multiply` takes such values, unchanged."""

    def partner(self, factor: DType) -> DType:
        """The type that the other factor must then have."""
        return factor

    def zero(self, f: Function) -> Value:
        return f.constant(0, self.sums, self.lanes)

    @abc.abstractmethod
    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        """The accumulator after one more step."""

    def add_up(self, f: Function, acc: Value, values: Value) -> Value:
        """Add each group of `values` to its lane."""
        return self.multiply(f, acc, f.constant(1, self.partner(values.dtype), values.lanes), values)


class ByteDot(Dot):
    """A dot on 8-bit factors of either signedness."""

    name = "int8"

    def accepts(self, dtype: DType) -> bool:
        return dtype.itemsize == 1

    def factor(self, dtype: DType) -> DType:
        return I8 if dtype.kind == "b" else dtype


class WidenedByteDot(ByteDot):
    """Bytes widened to 16 bits and multiplied in pairs, where nothing can saturate."""

    group = 2

    def factor(self, dtype: DType) -> DType:
        return I16


@dataclass(frozen=True)
class Isa:
    name: str  # as `LOWGEMM_ISA` spells it
    target: Target
    dots: tuple[Dot, ...]

    def __str__(self) -> str:
        return self.name
