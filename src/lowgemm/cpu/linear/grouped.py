"""The tile for weights with a scale and a zero point for each group, at 4 or 8 bits.

A panel holds, for each group in turn: its codes as [step][column][k], then a scale for each
column, then a zero point for each. At 4 bits a byte holds two steps, the first in its low nibble.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import F32, I8, I32, I64, POINTER, U8, DType, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.linear import floats
from lowgemm.model.problem import Array
from lowgemm.model.weights import GROUP_UNIT, zero_steps

_VECTORS = 2
LONG_GROUP = (2**31 - 1) // (255 * 127)  # beyond it, sums of unsigned 8-bit codes can leave int32


class GroupedLayout(NamedTuple):
    dot: Dot
    bits: int
    scale_type: DType

    @property
    def columns(self) -> int:
        return _VECTORS * self.dot.lanes

    @property
    def code_type(self) -> DType:
        """The signedness that the dot can multiply by signed rows."""
        return I8 if self.dot.partner(self.dot.factor(U8)) == U8 else U8

    @property
    def row_type(self) -> DType:
        return self.dot.partner(self.dot.factor(self.code_type))

    @property
    def code_offset(self) -> int:
        return 128 * (self.bits == 8 and self.code_type == I8)

    @property
    def parameter_bytes(self) -> int:
        """Of one column in one group."""
        return self.scale_type.itemsize + 1

    def shape(self, rows: int, depth: int, group: int) -> tuple[int, int, int]:
        """Of the packed bytes: panels, groups, and the bytes of one group in one panel."""
        each = self.columns * (group * self.bits // 8 + self.parameter_bytes)
        return -(-rows // self.columns), -(-depth // group), each

    def pack(self, codes: Array, scale: Array, zero: Array, group: int) -> Array:
        (rows, groups), width, spare = scale.shape, self.columns, -len(codes) % self.columns
        panels = (rows + spare) // width
        codes = np.pad(codes ^ self.code_offset, ((0, spare), (0, groups * group - codes.shape[1])))
        steps = codes.reshape(
            panels, width, groups, group // self.dot.group, self.dot.group
        ).transpose(0, 2, 3, 1, 4)
        steps = steps[:, :, ::2] | steps[:, :, 1::2] << 4 if self.bits == 4 else steps
        parts = [steps.reshape(panels, groups, width * group * self.bits // 8)] + [
            np.pad(x, ((0, spare), (0, 0)))
            .reshape(panels, width, groups)
            .swapaxes(1, 2)
            .copy()
            .view(U8)
            for x in (scale, zero)
        ]
        return np.concatenate(parts, 2)

    def unpack(
        self, storage: Array, rows: int, depth: int, group: int
    ) -> tuple[Array, Array, Array]:
        storage = storage.reshape(self.shape(rows, depth, group))
        (panels, groups, _), width = storage.shape, self.columns
        length = width * group * self.bits // 8
        packed, scale, zero = np.split(
            storage, [length, length + width * self.scale_type.itemsize], 2
        )
        steps = packed.reshape(
            panels, groups, length // (width * self.dot.group), 1, width, self.dot.group
        )
        steps = (
            np.concatenate([steps & 15, steps >> 4], 3)
            if self.bits == 4
            else steps ^ self.code_offset
        )
        codes = steps.transpose(0, 4, 1, 2, 3, 5).reshape(panels * width, groups * group)
        scale, zero = (
            x.swapaxes(1, 2).reshape(panels * width, groups)[:rows].copy()
            for x in (scale.view(self.scale_type), zero)
        )
        return codes[:rows, :depth].copy(), scale, zero


@dataclass(frozen=True)
class SumGroups(Routine):
    """Each group's sum in each quantized row, as floats: what the weights' zero points multiply."""

    dtype: DType

    # the rows, their number and stride; groups and their size; the sums and their stride
    parameters = (POINTER, I64, I64, I64, I64, POINTER, I64)

    def emit(self, f: Function, first: Value, rows: Value, stride: Value, *args: Value) -> None:
        groups, group, sums, sums_stride = args
        with f.loop(0, rows) as row, f.loop(0, groups) as g:
            total, start = (
                f.variable(f.constant(0, I32)),
                first + row * stride + g * group * self.dtype.itemsize,
            )
            for span in f.spans(group, [4 * GROUP_UNIT, GROUP_UNIT]):
                values = f.load(start + span.start * self.dtype.itemsize, self.dtype, span.width)
                # Unsigned, so that x86 can sum bytes in one instruction.
                shifted = (values.to(U8) ^ 128).to(I32)
                total.set(total + shuffles.reduce(shifted, Value.__add__) - 128 * span.width)
            f.store(sums + row * sums_stride + g * F32.itemsize, total.to(F32))


@dataclass(frozen=True)
class GroupedTile(Routine):
    """Writes float32 sums for a whole panel's width."""

    layout: GroupedLayout
    long_groups: bool

    # rows; groups and their size; A and its stride; A's group sums and their stride; the panel;
    # the sums and their stride
    parameters = (I64, I64, I64, POINTER, I64, POINTER, I64, POINTER, POINTER, I64)

    @property
    def rows(self) -> int:
        """Each takes two integer and two float accumulators."""
        return self.target.registers // (5 * self.layout.dot.registers)

    def emit(self, f: Function, rows: Value, *args: Value) -> None:
        for height in f.switch(rows, range(1, self.rows + 1)):
            self._multiply(f, height, *args)

    def _multiply(
        self, f: Function, height: int, groups: Value, group: Value, *args: Value
    ) -> None:
        a, a_stride, a_sums, a_sums_stride, panel, sums, sums_stride = args
        layout, dot = self.layout, self.layout.dot
        code_bytes = group * (layout.columns * layout.bits // 8)
        # The sum of (code - 128) * a always fits int32, so subtracting puts a wrapped sum right.
        late_offset = 128 - layout.code_offset if self.long_groups and layout.bits == 8 else 0
        totals = [
            [f.variable(f.constant(0, F32, dot.lanes)) for _ in range(_VECTORS)]
            for _ in range(height)
        ]
        with f.loop(0, groups) as g:
            codes = panel + g * (code_bytes + layout.columns * layout.parameter_bytes)
            lines = [
                a + a_stride * row + g * group * layout.row_type.itemsize for row in range(height)
            ]
            accs = self._sum_group(f, lines, codes, group)
            zeros = codes + code_bytes + layout.columns * layout.scale_type.itemsize
            for v in range(_VECTORS):
                span = Span(f.constant(v * dot.lanes), dot.lanes, None)
                scale = floats.load(f, layout.scale_type, codes + code_bytes, span)
                zero = f.load(zeros + span.start, U8, dot.lanes).to(I32) - layout.code_offset
                weight = (zero - late_offset).to(F32) * (-1 / zero_steps(layout.bits))
                for row in range(height):
                    a_sum = f.load(a_sums + a_sums_stride * row + g * F32.itemsize, F32)
                    acc = accs[row][v] - a_sum.to(I32) * late_offset
                    centred = weight.intrinsic("fmuladd", a_sum, acc.to(F32))
                    totals[row][v].set(centred.intrinsic("fmuladd", scale, totals[row][v]))
        for row, vectors in enumerate(totals):
            f.store(sums + sums_stride * row, shuffles.concat([total.get() for total in vectors]))

    def _sum_group(
        self, f: Function, lines: list[Value], codes: Value, group: Value
    ) -> list[list[Value]]:
        layout, dot, rows = self.layout, self.layout.dot, Reader.plain(self.layout.row_type)
        accs = [[f.variable(dot.zero(f)) for _ in range(_VECTORS)] for _ in lines]
        steps = 8 // layout.bits
        with f.loop(0, group, steps * dot.group) as k:
            first = codes + k * (layout.columns * layout.bits // 8)
            stored = [f.load(first + v * dot.elements, U8, dot.elements) for v in range(_VECTORS)]
            for step in range(steps):
                unpacked = [(x >> 4 * step) & 15 if steps > 1 else x for x in stored]
                columns = [
                    x.to(layout.code_type).to(dot.factor(layout.code_type)) for x in unpacked
                ]
                for line, row in zip(lines, accs, strict=True):
                    factor = rows.broadcast(
                        f, dot, line + (k + step * dot.group) * rows.stored.itemsize
                    )
                    for acc, column in zip(row, columns, strict=True):
                        acc.set(dot.multiply(f, acc, factor, column))
        return [[acc.get() for acc in row] for row in accs]
