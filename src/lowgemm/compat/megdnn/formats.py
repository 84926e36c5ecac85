"""MegEngine's blocked formats, to and from plain matrices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowgemm.api.adapters import regroup
from lowgemm.model.formats import Array


class Format(NamedTuple):
    """A is (M/p, K/p, p, p), B is (K/p, N, p) and C is (M/p, N, p), for a pack size p over 1."""

    pack: int
    depth_innermost: bool = False  # whether a block of A is [m][d], as opposed to [d][m]

    def plain_a(self, a: Array, transposed: bool) -> Array:
        """A transpose swaps only the first two axes."""
        a = a.swapaxes(0, 1) if transposed else a
        if self.pack == 1:
            return a
        rows, depth, p, _ = a.shape
        blocks = a[:, :, None] if self.depth_innermost else a[..., None]
        return regroup.split(blocks).reshape(rows * p, depth * p)

    def plain_b(self, b: Array, transposed: bool) -> Array:
        if self.pack == 1:
            return b.T if transposed else b
        if transposed:
            return b.reshape(len(b), b.shape[1] * self.pack).T
        return regroup.split(b[:, :, None, :, None]).reshape(len(b) * self.pack, b.shape[1])

    def store_c(self, plain: Array, c: Array) -> None:
        rows = np.ascontiguousarray(plain).reshape(len(c), self.pack, c.shape[1])
        regroup.merge(rows, c[:, :, None, :, None])


FORMATS = {"DEFAULT": Format(1), "MK4": Format(4), "MK8": Format(8), "MK4_DOT": Format(4, True)}
