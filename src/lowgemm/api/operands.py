"""Which operands `matmul` takes, and the shape and type of their product."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from lowgemm.model.problem import MAX_DIMENSIONS, DType

Shape = tuple[int, ...]

FLOATS = (np.dtype(np.float16), np.dtype(np.float32))


class Operand(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


def check_operand(name: str, operand: Operand) -> None:
    dtype, ndim = operand.dtype, len(operand.shape)
    if dtype.kind not in "biu" and dtype not in FLOATS:
        mend = (
            "convert it with .astype(np.float32), or call numpy.matmul"
            if dtype.kind in "fc"
            else "if it holds whole numbers that fit 64 bits, convert it with .astype(np.int64)"
        )
        raise TypeError(
            f"{name} has type {dtype}, but lowgemm multiplies bool, integers, float16 and float32; "
            + mend
        )
    if not 1 <= ndim <= MAX_DIMENSIONS:
        raise ValueError(f"{name} must have 1 to {MAX_DIMENSIONS} dimensions, got {ndim}")


def default_type(a: DType, b: DType) -> DType:
    if (a.kind == "f") != (b.kind == "f"):
        raise TypeError(
            f"a has type {a} and b has type {b}, but integers and floats do not mix; "
            "convert one with .astype(), or call numpy.matmul"
        )
    if a.kind == "f":
        return np.promote_types(a, b)
    return np.dtype(np.int32 if a.itemsize == b.itemsize == 1 else np.int64)


def batch_shape(a: Shape, b: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} do not broadcast together") from None


def result_shape(a: Shape, b: Shape) -> Shape:
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(f"a of shape {a} has K = {a[-1]}, but b of shape {b} has K = {depth}")
    return (*batch_shape(a, b), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
