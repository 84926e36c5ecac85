"""What an instruction set tells the kernel generator: a target, and a `Dot` for each type."""

from __future__ import annotations

import abc
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from lowgemm.cpu.codegen import Address, Function, Target, Value
from lowgemm.model.formats import I32, I64, Format
from lowgemm.model.ranges import Range

_LATENCY = 3.9  # cycles of a multiply-add: just under four, so that full pipes win a tie
_LOADS = 2  # in a cycle


class TileCall(NamedTuple):
    """The arguments of a tile: some rows of A times one panel of B."""

    rows: Value
    columns: Value
    depth: Value
    a: Address
    a_stride: Value
    panel: Address
    sums: Address
    sums_stride: Value
    add: Value  # whether to add to the sums that are there
    column_sums: Address
    weight: Value  # sums start from this times the column sums


@dataclass(frozen=True)
class Dot(abc.ABC):
    """A vector multiply-add: each of `lanes` sums gains the products of `group` adjacent pairs."""

    lanes: int
    rows: int  # the register tile is `rows` x `vectors` accumulators
    vectors: int
    cycles: float  # per `multiply`, with the pipes full
    by_lane: bool = False  # whether the tile takes A from the lanes of panels, not by broadcasts
    held_groups: int = 4  # of K, that `sweep` keeps in registers beside the dot's temporaries

    name: ClassVar[str]
    takes: ClassVar[tuple[Format, ...]]  # the types of values that can be a factor
    converts: ClassVar[tuple[Format, ...]] = ()  # integers that it takes in a product of floats
    leaves: ClassVar[tuple[Format, ...]] = ()  # array types that a narrower dot always serves
    group: ClassVar[int]
    sums: ClassVar[Format] = I32
    line_sums: ClassVar[Format] = I64  # of the sums along K that zero points need
    registers: ClassVar[int] = 1  # that one accumulator takes
    max_steps: ClassVar[int] = 1 << 40  # before an accumulator must be finished
    exact_depth: ClassVar[int] = 0  # the K up to which `sums` cannot wrap, if that is of any use

    b_values: ClassVar[Range | None] = None  # that a scan must have found B to lie in
    any_signs: ClassVar[bool] = False  # whether the tile takes bytes of A as they are, whatever B's
    rows_together: ClassVar[int] = 1  # in one accumulator of the tile
    row_unit: ClassVar[int] = 1  # rows are read in multiples of this
    min_rows: ClassVar[int] = 0  # under this, it is chosen only when it has no rival
    overrun: ClassVar[int] = 0  # the bytes that the tile may read past its last panel
    tiled_only: ClassVar[bool] = False  # whether the few-row methods are left to a narrower set
    own_tile: ClassVar[bool] = False  # whether `emit_tile` replaces the shared register tile

    @property
    def columns(self) -> int:
        """The width of the register tile, and so of a panel of B."""
        return self.vectors * self.lanes

    @property
    def span(self) -> int:
        """How many columns of a row-major B are interleaved at once: a power of two."""
        return min(1 << (self.columns - 1).bit_length(), 4 * self.lanes)

    @property
    def needs_zeros(self) -> bool:
        """Whether A must be zero past K too. A zero in B does not cancel a NaN."""
        return self.sums.is_float

    @property
    def strip_unit(self) -> int:
        """Strips of rows start at multiples of this."""
        return self.rows if self.by_lane else self.row_unit

    @property
    def for_a(self) -> Self:
        """The dot whose panels are as wide as this one's tile is high."""
        return replace(self, vectors=self.rows // self.lanes)

    @property
    def elements(self) -> int:
        """How many elements of each factor one `multiply` takes."""
        return self.group * self.lanes

    @abc.abstractmethod
    def factor(self, format: Format) -> Format:
        """The type in which `multiply` takes such values, unchanged."""

    def partner(self, factor: Format) -> Format:
        """The type that the other factor must then have."""
        return factor

    def zero(self, f: Function) -> Value:
        return f.constant(0, self.sums, self.lanes)

    @abc.abstractmethod
    def multiply(self, f: Function, acc: Value, a: Value, b: Value) -> Value:
        """The accumulator after one more step."""

    def narrow_step(self, f: Function, unsigned: Value, signed: Value) -> Value:
        """For a dot with `b_values`: int16 sums, to add up while they fit and then widen."""
        raise NotImplementedError

    def widened(self, f: Function, narrow: Value) -> Value:
        raise NotImplementedError

    def finish(self, acc: Value) -> Value:
        """An accumulator as `lanes` sums."""
        return acc

    def for_rows(self, sums: Value) -> Value:
        """An accumulator of the tile that has these sums in each of its rows."""
        return sums

    def rows_of(self, acc: Value) -> list[Value]:
        """The finished sums of each row in an accumulator of the tile."""
        return [self.finish(acc)]

    def no_line_sums(self, f: Function) -> Value:
        return f.constant(0, self.line_sums, self.lanes)

    def add_up(self, f: Function, line_sums: Value, values: Value) -> Value:
        """Add each group of `values` to its lane."""
        wide = values.to(self.line_sums)
        for first in range(self.group):
            line_sums += wide.shuffle(range(first, self.elements, self.group))
        return line_sums

    def step_cycles(self, rows: int, vectors: int) -> float:
        """For one group of K in all tiles: bound by multiplies, their latency or loads."""
        strips, across = -(-rows // self.rows), -(-vectors // self.vectors)
        multiplies = -(-rows // self.rows_together) * self.rows_together * vectors * self.cycles
        return max(
            multiplies, _LATENCY * strips * across, (strips * vectors + rows * across) / _LOADS
        )

    def begin(self, f: Function) -> None:  # noqa: B027
        """Runs before each task."""

    def end(self, f: Function) -> None:  # noqa: B027
        """Runs after each task."""

    def emit_tile(self, f: Function, t: TileCall, a_type: Format, b_type: Format) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Isa:
    name: str  # as `LOWGEMM_ISA` spells it
    target: Target
    dots: tuple[Dot, ...]  # for other types, those of the sets that it includes serve

    def refusal(self) -> str | None:
        """Why a CPU that has these instructions must not use them. It is asked at first use."""
        return None

    def __str__(self) -> str:
        return self.name
