"""A right operand laid out on the GPU: int8, contiguous along K, aligned, and with its sums."""

from __future__ import annotations

from typing import Any

import torch

from lowgemm.cuda import interop, launch, tilings
from lowgemm.cuda.geometry import Strides


class Lines:
    def __init__(self, given: Any) -> None:
        with interop.callers_stream(given):
            b = interop.as_tensor(given)
            self.dtype, matrices = b.dtype, b if b.ndim > 1 else b[:, None]
            *batch, depth, columns = matrices.shape
            lines = b.new_empty((*batch, columns, tilings.aligned(depth)), dtype=torch.int8)
            sums = b.new_empty((*batch, 1, columns), dtype=torch.int64)
            *outer, down, across = matrices.stride()
            launch.prepare(
                b,
                Strides(tuple(outer) or (0,), across, down),
                tuple(batch) or (1,),
                columns,
                depth,
                lines,
                sums,
            )
        values = lines[..., :depth].mT
        self.values, self.sums = (values, sums) if b.ndim > 1 else (values[:, 0], sums[:, 0])

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (self.values, self.sums))

    def plain(self) -> torch.Tensor:
        return (  # type: ignore[no-any-return]
            self.values.view(torch.uint8) ^ 128
            if self.dtype == torch.uint8
            else self.values.to(self.dtype)
        )
