"""The tile for weights with a scale and a zero point for each group: see `operands/grouped.py`."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Value, shuffles
from lowgemm.cpu.isa.base import TileCall
from lowgemm.cpu.operands.grouped import LONG_GROUP, VECTORS, GroupedLayout
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import F32, I16, I32, U8, Format
from lowgemm.model.weights import GROUP_UNIT, HADAMARD, zero_steps

NEAR_BYTES = 2048  # how far ahead a tile fetches weights that it is the first to read


@dataclass(frozen=True)
class SumGroups(Routine):
    """Each group's sum in each quantized row, as floats: what the weights' zero points multiply."""

    format: Format

    def emit(self, f: Function, rows: Lines, group: Value, sums: Address) -> None:
        first, stride, _, count, depth = rows
        groups, zeros = depth.ceil_div(group), f.constant(0, self.format, HADAMARD)
        # The last group may reach past the last block.
        with (
            f.loop(0, count) as row,
            f.loop(depth.round_up(HADAMARD), groups * group, HADAMARD) as k,
        ):
            f.store(first + row * stride + k * self.format.itemsize, zeros)
        with f.loop(0, count) as row, f.loop(0, groups) as g:
            total = f.variable(f.constant(0, I32))
            start = first + row * stride + g * group * self.format.itemsize
            for span in f.spans(group, [4 * GROUP_UNIT, GROUP_UNIT]):
                values = f.load(start + span.start * self.format.itemsize, self.format, span.width)
                # Unsigned, so that x86 can sum bytes in one instruction.
                shifted = (values.to(U8) ^ 128).to(I32)
                total.set(total + shuffles.reduce(shifted, Value.__add__) - 128 * span.width)
            f.store(sums + (row * groups + g) * F32.itemsize, total.to(F32))


@dataclass(frozen=True)
class GroupedTile(Routine):
    """Writes float32 sums for a whole panel's width."""

    layout: GroupedLayout

    @property
    def shape(self) -> tuple[int, int]:
        """Each row takes two integer and two float accumulators."""
        return self.target.registers // (5 * self.layout.dot.registers), self.layout.columns

    def emit(self, f: Function, t: TileCall, groups: Value, group: Value, a_sums: Address) -> None:
        for height in f.switch(t.rows, range(1, self.shape[0] + 1)):
            self._multiply(f, height, t, groups, group, a_sums)

    def _multiply(
        self, f: Function, height: int, t: TileCall, groups: Value, group: Value, a_sums: Value
    ) -> None:
        layout, dot, scales = self.layout, self.layout.dot, self.layout.scales
        code_bytes = group * (layout.columns * layout.bits // 8)
        # The sum of (code - 128) * a always fits int32, so subtracting puts a wrapped sum right.
        wraps = scales.longest > LONG_GROUP and layout.bits == 8
        late_offset = 128 - layout.code_offset if wraps else 0
        nothing = f.constant(0, F32, dot.lanes)
        totals = [[f.variable(nothing) for _ in range(VECTORS)] for _ in range(height)]
        with f.loop(0, groups) as g:
            codes = t.panel + g * (layout.column_bytes(group) * layout.columns)
            first = t.a + g * group * layout.row_format.itemsize
            lines = [first + t.a_stride * row for row in range(height)]
            accs = self._sum_group(f, lines, codes, group)
            zeros = codes + code_bytes + layout.columns * scales.format.itemsize
            for v in range(VECTORS):
                address = codes + code_bytes + v * dot.lanes * scales.format.itemsize
                scale = f.convert(f.load(address, scales.format, dot.lanes), F32)
                zero = f.load(zeros + v * dot.lanes, U8, dot.lanes).to(I32) - layout.code_offset
                weight = (zero - late_offset).to(F32) * (-1 / zero_steps(layout.bits))
                for row in range(height):
                    a_sum = f.load(a_sums + (groups * row + g) * F32.itemsize, F32)
                    acc = accs[row][v] - a_sum.to(I32) * late_offset
                    centred = weight.intrinsic("fmuladd", a_sum, acc.to(F32))
                    totals[row][v].set(centred.intrinsic("fmuladd", scale, totals[row][v]))
        for row, vectors in enumerate(totals):
            f.store(t.sums + t.sums_stride * row, shuffles.concat([x.get() for x in vectors]))

    def _sum_group(
        self, f: Function, lines: list[Value], codes: Value, group: Value
    ) -> list[list[Value]]:
        layout, dot, rows = self.layout, self.layout.dot, Reader.plain(self.layout.row_format)
        # Each int16 gets half of a group's products.
        in_words = dot.b_values and layout.scales.longest // 2 * 127 << layout.bits < 2**15
        zero = dot.zero(f).view(I16) if in_words else dot.zero(f)
        accs = [[f.variable(zero) for _ in range(VECTORS)] for _ in lines]
        steps, signs = 8 // layout.bits, layout.code_format
        with f.loop(0, group, steps * dot.group) as k:
            first = codes + k * (layout.columns * layout.bits // 8)
            for offset in range(0, VECTORS * dot.elements, CACHE_LINE):
                f.prefetch(first + (NEAR_BYTES + offset))
            stored = [f.load(first + v * dot.elements, U8, dot.elements) for v in range(VECTORS)]
            for step in range(steps):
                unpacked = [(x >> layout.bits * step) & (1 << layout.bits) - 1 for x in stored]
                columns = [x.to(signs).to(dot.factor(signs)) for x in unpacked]
                for line, row in zip(lines, accs, strict=True):
                    address = line + (k + step * dot.group) * rows.stored.itemsize
                    factor = rows.broadcast(f, dot, address)
                    for acc, column in zip(row, columns, strict=True):
                        if in_words:
                            acc.set(acc + dot.narrow_step(f, column, factor))
                        else:
                            acc.set(dot.multiply(f, acc, factor, column))
        return [[dot.widened(f, x) if in_words else x.get() for x in row] for row in accs]
