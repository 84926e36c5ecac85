"""The layout of packed weights with a scale and a zero point for each group, at 2, 4 or 8 bits.

A panel holds, for each group in turn: its codes as [step][column][k], then a scale for each
column, then a zero point for each. Narrow steps share their bytes, the first in the lowest bits.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.panels import Size
from lowgemm.model.formats import I7, I8, U8, Array, Encoding, Format, Scales
from lowgemm.model.problem import rounded_depth
from lowgemm.model.weights import stack_codes, unstack_codes

VECTORS = 2  # across a panel
LONG_GROUP = (2**31 - 1) // (255 * 127)  # beyond it, sums of unsigned 8-bit codes can leave int32


@functools.cache
def dot(bits: int) -> Dot:
    """The one that multiplies such weights here."""
    if bits < 8 and (narrow := isa.packer(I7)[1]).b_values:
        return narrow
    return next(x for each in isa.usable() for x in each.dots if I8 in x.takes and not x.tiled_only)


def format_of(bits: int, scale: Format, group: int) -> Format:
    longest = rounded_depth(group) if group > LONG_GROUP else min(rounded_depth(group), LONG_GROUP)
    return Format(f"uint{bits}", bits, Encoding.UNSIGNED, scales=Scales(scale, longest))


class GroupedLayout(NamedTuple):
    dot: Dot
    format: Format

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def scales(self) -> Scales:
        assert self.format.scales
        return self.format.scales

    @property
    def columns(self) -> int:
        return VECTORS * self.dot.lanes

    @property
    def code_format(self) -> Format:
        """The signedness that the dot can multiply by signed rows."""
        return I8 if self.dot.partner(self.dot.factor(U8)) == U8 else U8

    @property
    def row_format(self) -> Format:
        return self.dot.partner(self.dot.factor(self.code_format))

    @property
    def code_offset(self) -> int:
        return 128 * (self.bits == 8 and self.code_format == I8)

    def column_bytes(self, group: Size) -> Size:
        """Of one column in one group: its codes, its scale and its zero point."""
        return group * self.bits // 8 + (self.scales.format.itemsize + 1)

    def shape(self, rows: int, depth: int, group: int) -> tuple[int, int, int]:
        """Of the packed bytes: panels, groups, and the bytes of one group in one panel."""
        each = self.columns * self.column_bytes(group)
        return -(-rows // self.columns), -(-depth // group), each

    def pack(self, codes: Array, scale: Array, zero: Array, group: int) -> Array:
        (rows, groups), width, spare = scale.shape, self.columns, -len(codes) % self.columns
        panels = (rows + spare) // width
        codes = np.pad(codes ^ self.code_offset, ((0, spare), (0, groups * group - codes.shape[1])))
        steps = codes.reshape(panels, width, groups, group // self.dot.group, self.dot.group)
        steps = steps.transpose(0, 2, 3, 1, 4)
        steps = stack_codes(steps, self.bits, axis=2)
        parts = [steps.reshape(panels, groups, width * group * self.bits // 8)]
        for each in (scale, zero):
            by_panel = np.pad(each, ((0, spare), (0, 0))).reshape(panels, width, groups)
            parts.append(by_panel.swapaxes(1, 2).copy().view(np.uint8))
        return np.concatenate(parts, 2)

    def unpack(
        self, storage: Array, rows: int, depth: int, group: int
    ) -> tuple[Array, Array, Array]:
        storage = storage.reshape(self.shape(rows, depth, group))
        (panels, groups, _), width = storage.shape, self.columns
        length = width * group * self.bits // 8
        scale_bytes, step = width * self.scales.format.itemsize, self.dot.group
        packed, scale, zero = np.split(storage, [length, length + scale_bytes], 2)
        steps = packed.reshape(panels, groups, length // (width * step), width, step)
        steps = unstack_codes(steps, self.bits, axis=2)
        codes = steps.transpose(0, 3, 1, 2, 4).reshape(panels * width, groups * group)
        scale, zero = (
            x.swapaxes(1, 2).reshape(panels * width, groups)[:rows].copy()
            for x in (scale.view(self.scales.format.dtype), zero)
        )
        return codes[:rows, :depth] ^ self.code_offset, scale, zero
