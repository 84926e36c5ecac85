"""A right operand laid out on the GPU: int8, contiguous along K, aligned, and with its sums."""

from __future__ import annotations

from typing import Any

import torch

from lowgemm.cuda import grids, launches, tilings
from lowgemm.cuda.launches import Pointer
from lowgemm.model import formats
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import Range


class PackedLines(PackedMatrix):
    is_cuda = True

    def __init__(self, b: torch.Tensor) -> None:
        format, matrices = formats.of(b), b if b.ndim > 1 else b[:, None]
        *batch, depth, columns = matrices.shape
        lines = b.new_empty((*batch, columns, tilings.aligned(depth)), dtype=torch.int8)
        self.sums = b.new_empty((*batch, columns), dtype=torch.int64)
        *outer, down, across = matrices.stride()
        source = grids.Strided(Pointer("b", b.dtype), tuple(outer) or (0,), across, down)
        to, sums = Pointer("lines", lines.dtype), Pointer("sums", self.sums.dtype)
        launch = grids.preparing(source, tuple(batch) or (1,), columns, depth, to, sums)
        launches.run([launch], {"b": b, "lines": lines, "sums": self.sums})
        self.lines = lines[..., :depth].mT if b.ndim > 1 else lines[0, :depth]
        super().__init__(b.shape, format.dtype, self.lines.stride())
        self.device, self.values = b.device, Range.of_format(format)

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (self.lines, self.sums))

    def plain(self) -> Any:
        dtype = getattr(torch, self.dtype.name)
        is_flipped = dtype == torch.uint8
        return self.lines.view(dtype) ^ 128 if is_flipped else self.lines.to(dtype, copy=True)
