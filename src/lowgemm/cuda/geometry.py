"""Broadcasting a call's tensors against each other, from their shapes and strides alone."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from lowgemm.model.problem import Step


class Strides(NamedTuple):
    """In elements, and zero on axes of size 1."""

    batch: tuple[int, ...]
    down: int
    across: int

    def steps(self, rows: int, columns: int) -> tuple[Step, Step]:
        down, across = (
            Step.UNIT if stride == 1 or size <= 1 else Step.STRIDED
            for stride, size in ((self.down, rows), (self.across, columns))
        )
        return down, across

    def as_parameter(self) -> tuple[Any, ...]:
        """With () for one axis along which it is constant, so that a kernel loads less."""
        if not self.down:
            return self.batch, (), (self.across,)
        return self.batch, (self.down,), (self.across,) if self.across else ()


class Geometry(NamedTuple):
    m: int
    n: int
    k: int
    batch: tuple[int, ...]  # with one axis at least
    strides: dict[str, Strides]

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor], batch: tuple[int, ...]) -> Geometry:
        """The tensors must be valid together, and include `a`, `b` and `out`."""
        a, b = tensors["a"], tensors["b"]
        has_rows, has_columns, batch = a.ndim > 1, b.ndim > 1, batch or (1,)
        strides = {}
        for name, tensor in tensors.items():
            own = [
                stride * (size > 1)
                for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            ]
            across = own.pop() if own and (has_columns or name in ("a", "a_zero")) else 0
            down = own.pop() if own and (has_rows or name in ("b", "b_zero", "b_sums")) else 0
            strides[name] = Strides((0,) * (len(batch) - len(own)) + tuple(own), down, across)
        m, n = a.shape[-2] if has_rows else 1, b.shape[-1] if has_columns else 1
        return cls(m, n, a.shape[-1], batch, strides)._folded()

    def _folded(self) -> Geometry:
        """With the batch as more rows, if it shares one B and every stride allows."""
        sizes, merged = (*self.batch, self.m), {}
        for name, x in self.strides.items():
            moving = [
                (size, stride)
                for size, stride in zip(sizes, (*x.batch, x.down), strict=True)
                if size > 1
            ]
            if name in ("b", "b_zero", "b_sums"):
                even, down = not any(x.batch), x.down
            else:
                even = all(
                    outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(moving)
                )
                down = moving[-1][1] if moving else 0
            if not even:
                return self
            merged[name] = Strides((0,), down, x.across)
        return Geometry(math.prod(sizes), self.n, self.k, (1,), merged)
