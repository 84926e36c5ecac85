"""The tile for weights with a scale and a zero point for each group: see `operands/grouped.py`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lowgemm.cpu.codegen import CACHE_LINE, Address, Function, Routine, Value, shuffles
from lowgemm.cpu.isa.base import TileCall
from lowgemm.cpu.operands.grouped import LONG_GROUP, VECTORS, GroupedLayout
from lowgemm.cpu.operands.packing import Lines
from lowgemm.cpu.operands.reader import Reader
from lowgemm.model.formats import F32, I16, I32, U8, Format
from lowgemm.model.weights import GROUP_UNIT, HADAMARD, run_of, stacked_length, zero_steps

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
    groups_inputs: bool  # whether a row's codes are followed by a factor for each group

    @property
    def together(self) -> int:
        """How many steps can be added up in int16, which gets two products from each."""
        greatest_code = (1 << self.layout.bits) - 1
        return 1 << ((2**15 - 1) // (2 * 127 * greatest_code)).bit_length() >> 1

    @property
    def in_words(self) -> bool:
        """Whether a whole group is."""
        dot = self.layout.dot
        return bool(dot.b_values) and self.layout.scales.longest <= self.together * dot.group

    @property
    def shape(self) -> tuple[int, int]:
        """Each row takes two integer and two float accumulators.

        Sums in int16 gain more from sharing the unpacking among twice the rows than they lose by
        keeping the floats in memory.
        """
        rows = self.target.registers // (5 * self.layout.dot.registers)
        return rows * (1 + self.in_words), self.layout.columns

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
            factors = t.a + t.depth.round_up(HADAMARD) * layout.row_format.itemsize
            for v in range(VECTORS):
                address = codes + code_bytes + v * dot.lanes * scales.format.itemsize
                scale = f.convert(f.load(address, scales.format, dot.lanes), F32)
                address = zeros + v * dot.lanes * layout.zero_format.itemsize
                zero, shift = f.load(address, layout.zero_format, dot.lanes), late_offset
                shift += layout.code_offset
                if scales.has_offsets:
                    offset = f.convert(zero, F32) + scale * shift if shift else f.convert(zero, F32)
                else:
                    offset = (zero.to(I32) - shift).to(F32) * (-1 / zero_steps(layout.bits))
                for row in range(height):
                    a_sum = f.load(a_sums + (groups * row + g) * F32.itemsize, F32)
                    acc = accs[row][v] - a_sum.to(I32) * late_offset
                    terms = [scale]  # what is yet to be multiplied in
                    if scales.has_offsets:
                        real, terms = offset.intrinsic("fmuladd", a_sum, acc.to(F32) * scale), []
                    else:
                        real = offset.intrinsic("fmuladd", a_sum, acc.to(F32))
                    if self.groups_inputs:
                        terms += [f.load(factors + t.a_stride * row + g * F32.itemsize, F32)]
                    factor = functools.reduce(Value.__mul__, terms or [scale.like(1)])
                    totals[row][v].set(real.intrinsic("fmuladd", factor, totals[row][v]))
        for row, vectors in enumerate(totals):
            f.store(t.sums + t.sums_stride * row, shuffles.concat([x.get() for x in vectors]))

    def _sum_group(
        self, f: Function, lines: list[Value], codes: Value, group: Value
    ) -> list[list[Value]]:
        layout, dot, rows = self.layout, self.layout.dot, Reader.plain(self.layout.row_format)
        together, in_words = self.together, self.in_words
        is_crowded = in_words and len(lines) > self.shape[0] // 2  # so nothing is loaded early
        zero = dot.zero(f).view(I16) if in_words else dot.zero(f)
        accs = [[f.variable(zero) for _ in range(VECTORS)] for _ in lines]
        steps, signs = run_of(layout.bits), layout.code_format
        places = range(0, stacked_length(1, layout.bits) * VECTORS * dot.elements, dot.elements)
        with f.loop(0, group, steps * dot.group) as k:
            first = codes + k * (layout.columns * layout.bits // 8)
            for offset in range(0, places.stop, CACHE_LINE):
                f.prefetch(first + (NEAR_BYTES + offset))
            words: dict[tuple[int, int], Value] = {}  # not yet widened, by row and vector
            for step in range(steps):
                if not step or is_crowded:
                    stored = [f.load(first + place, U8, dot.elements) for place in places]
                unpacked = [_codes(stored[v::VECTORS], layout.bits, step) for v in range(VECTORS)]
                columns = [x.to(signs).to(dot.factor(signs)) for x in unpacked]
                for i, (line, row) in enumerate(zip(lines, accs, strict=True)):
                    address = line + (k + step * dot.group) * rows.stored.itemsize
                    factor = rows.broadcast(f, dot, address)
                    for v, (acc, column) in enumerate(zip(row, columns, strict=True)):
                        if not dot.b_values:
                            acc.set(dot.multiply(f, acc, factor, column))
                            continue
                        word = dot.narrow_step(f, column, factor)
                        words[i, v] = word = words[i, v] + word if (i, v) in words else word
                        if in_words:
                            acc.set((acc + words.pop((i, v))).fenced())
                        elif (step + 1) % min(together, steps) == 0:
                            acc.set(acc + dot.widened(f, words.pop((i, v))))
                    if is_crowded:
                        f.keep_order()
        return [[dot.widened(f, x) if in_words else x.get() for x in row] for row in accs]


def _codes(run: list[Value], bits: int, step: int) -> Value:
    """One step's, from the vectors that `stack_codes` made of a run."""
    if bits not in (5, 6):
        return (run[0] >> bits * step) & (1 << bits) - 1
    place = (bits - 4) * step - 4  # of its high bits, from where they belong
    high = run[-1] >> place if place > 0 else run[-1] << -place
    return _codes([run[step // 2]], 4, step % 2) | high & (1 << bits) - 16
