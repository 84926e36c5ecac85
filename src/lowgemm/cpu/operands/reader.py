"""Loading an operand's elements as the type that a dot instruction takes."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import Function, Span, Value, shuffles
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.panels import element_format
from lowgemm.model.formats import BOOL, I8, I32, I64, U8, Format, integer


@dataclass(frozen=True)
class Reader:
    stored: Format  # in memory
    values: Format  # the narrowest type that holds them
    result: Format
    shift: int = 0  # the low bits to drop, for an estimate
    magnitudes: bool = False  # whether to drop the sign
    lift: int | None = None  # makes narrow values unsigned, where the usual 128 is too much

    @classmethod
    def plain(cls, format: Format) -> Reader:
        return cls(format, format, format)

    @property
    def offset(self) -> int:
        """What reading adds to each value, where the dot wants the other signedness.

        It acts as a zero point, and is taken out again through the other operand's sums.
        """
        usual = {(I8, U8): 128, (U8, I8): -128}.get((self.values, self.result), 0)
        return usual if self.lift is None else self.lift

    @property
    def is_encoded(self) -> bool:
        """Whether it is an integer whose byte does not hold it as it is."""
        return self.stored == BOOL or self.stored.is_sub_byte

    def lead_in(
        self, f: Function, origin: Value, stride: Value, length: Value, lanes: int
    ) -> Value:
        """How many elements to take apart, so that the loads of all the rest are aligned.

        NumPy aligns to 16 bytes only, and loads that straddle cache lines stream at half speed.
        """
        load = min(f.target.vector_bytes, lanes * self.stored.itemsize)
        pays = (stride & (load - 1)).eq(0) & (length * self.stored.itemsize >= 4 * load)
        return pays.select((-origin.to(I64) & (load - 1)) // self.stored.itemsize, 0)

    def convert(self, f: Function, stored: Value) -> Value:
        values = f.convert(stored, I8) if self.is_encoded else stored
        values = values.without_low_bits(self.shift)
        values = f.convert(values, element_format(self.values))
        if self.magnitudes:
            return abs(values)
        if self.offset:
            values = values ^ 0x80 if abs(self.offset) == 128 else values + self.offset
        return f.convert(values, self.result)

    def load(
        self,
        f: Function,
        address: Value,
        lanes: int,
        count: Value | None = None,
        stride: Value | None = None,
    ) -> Value:
        """Lanes past `count` are zero."""
        stored = f.load(address, self.stored, lanes, count=count, stride=stride, fill=-self.offset)
        values = self.convert(f, stored)
        if count is None or not (self.offset and (self.shift or self.is_encoded)):
            return values
        # No stored value is sure to convert to zero.
        return (f.constant(range(lanes), I32) < count.min(lanes).to(I32)).select(values, 0)

    def broadcast(self, f: Function, dot: Dot, address: Value, count: Value | None = None) -> Value:
        """One group of a row of A, in every lane."""
        group = f.load(address, self.stored, dot.group, count=count, fill=-self.offset)
        if self.stored.itemsize == self.result.itemsize:  # then the load itself can broadcast
            return self.convert(f, shuffles.repeat(group, dot.lanes))
        return shuffles.repeat(self.convert(f, group), dot.lanes)

    def broadcast_end(self, f: Function, dot: Dot, address: Value, count: Value) -> Value:
        """The short last group of a row that has a whole one. Its other elements are arbitrary."""
        missing = (-count + dot.group) * self.stored.itemsize
        word = f.load(address + -missing, integer(dot.group * self.stored.itemsize))
        group = (word >> (missing * 8).to(word.format)).view(self.stored)
        return self.convert(f, shuffles.repeat(group, dot.lanes))

    def interleaved(
        self,
        f: Function,
        dot: Dot,
        origin: Value,
        stride: Value,
        depth: Span,
        lines: Span,
        gap: Value | None = None,
    ) -> list[list[Value]]:
        """Read a block whose lines lie side by side, as in a row-major B, or `gap` apart.

        Returns, for each group of depth, vectors of n0k0 n0k1 n0k2 n0k3 | n1k0 ..., with zeros
        past either edge. Only the last group may be short.
        """
        pitch = self.stored.itemsize if gap is None else gap
        first = origin + depth.start * stride + lines.start * pitch
        rows = []
        for k in range(depth.width):
            if depth.count is None or k <= depth.width - dot.group:
                rows.append(self.load(f, first + stride * k, lines.width, lines.count, gap))
            else:
                exists = depth.count > k
                address = first + exists.select(stride * k, 0)
                rows.append(exists.select(self.load(f, address, lines.width, lines.count, gap), 0))
        groups = (rows[k : k + dot.group] for k in range(0, depth.width, dot.group))
        mixed = (shuffles.interleave(group, f.target.vector_bytes) for group in groups)
        return [shuffles.split(vector, dot.elements) for vector in mixed]
