"""The layout of packed weights with a scale and a zero point for each group, at 2 to 8 bits.

A panel holds, for each group in turn: its codes as [step][column][k], then a scale for each
column, then a zero point or an offset for each. Narrow steps share their bytes: see `stack_codes`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Value
from lowgemm.cpu.isa.base import Dot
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


def format_of(bits: int, scale: Format, group: int, has_offsets: bool) -> Format:
    longest = rounded_depth(group) if group > LONG_GROUP else min(rounded_depth(group), LONG_GROUP)
    return Format(
        f"uint{bits}", bits, Encoding.UNSIGNED, scales=Scales(scale, longest, has_offsets)
    )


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

    @property
    def zero_format(self) -> Format:
        return self.scales.format if self.scales.has_offsets else U8

    def column_bytes[Size: (int, Value)](self, group: Size) -> Size:
        """Of one column in one group: its codes, its scale and its zero point."""
        return group * self.bits // 8 + (self.scales.format.itemsize + self.zero_format.itemsize)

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
        self, storage: Array, numbers: Array, depth: int, group: int
    ) -> tuple[Array, Array, Array]:
        """Those rows, of storage that has its `shape`."""
        (panels, groups, _), width, step = storage.shape, self.columns, self.dot.group
        length, (panel, line) = width * group * self.bits // 8, np.divmod(numbers, width)
        packed, scale, zero = np.split(
            storage, [length, length + width * self.scales.format.itemsize], 2
        )
        units = packed.view(f"u{step}").reshape(panels, groups, length // (width * step), width)
        steps = np.ascontiguousarray(units[panel, :, :, line])[..., None].view(np.uint8)
        codes = unstack_codes(steps, self.bits, axis=2).reshape(len(numbers), groups * group)
        return (
            codes[:, :depth] ^ self.code_offset,
            scale.view(self.scales.format.dtype)[panel, :, line],
            zero.view(self.zero_format.dtype)[panel, :, line],
        )
