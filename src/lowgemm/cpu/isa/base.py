"""What an instruction set tells the kernel generator: a target, and a `Dot` for each type."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import I32, I64, DType, Value


@dataclass(frozen=True)
class Dot(abc.ABC):
    """A vector multiply-add: each of `lanes` sums gains the products of `group` adjacent pairs."""

    lanes: int
    rows: int  # the register tile is `rows` x `vectors` accumulators
    vectors: int
    cycles: float  # per `multiply`, with the pipes full

    name: ClassVar[str]
    takes: ClassVar[tuple[DType, ...]]  # the types of values that can be a factor
    leaves: ClassVar[tuple[DType, ...]] = ()  # array types that a narrower dot always serves
    group: ClassVar[int]
    sums: ClassVar[DType] = I32
    line_sums: ClassVar[DType] = I64  # of the sums along K that zero points need
    registers: ClassVar[int] = 1  # that one accumulator takes
    max_steps: ClassVar[int] = 1 << 40  # before an accumulator must be finished
    exact_depth: ClassVar[int] = 0  # the K up to which `sums` cannot wrap, if that is of any use

    @property
    def columns(self) -> int:
        """The width of the register tile, and so of a panel of B."""
        return self.vectors * self.lanes

    @property
    def elements(self) -> int:
        """How many elements of each factor one `multiply` takes."""
        return self.group * self.lanes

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

    def finish(self, acc: Value) -> Value:
        """An accumulator as `lanes` sums."""
        return acc

    def no_line_sums(self, f: Function) -> Value:
        return f.constant(0, self.line_sums, self.lanes)

    def add_up(self, f: Function, line_sums: Value, values: Value) -> Value:
        """Add each group of `values` to its lane."""
        wide = values.to(self.line_sums)
        for first in range(self.group):
            line_sums += wide.shuffle(range(first, self.elements, self.group))
        return line_sums


@dataclass(frozen=True)
class Isa:
    name: str  # as `LOWGEMM_ISA` spells it
    target: Target
    dots: tuple[Dot, ...]

    def __str__(self) -> str:
        return self.name
