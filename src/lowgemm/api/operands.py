"""Which operands `matmul` takes, and the shape and type of their product."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from lowgemm.model.problem import MAX_DIMENSIONS, DType

Shape = tuple[int, ...]


class Operand(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


def check_operand(name: str, operand: Operand) -> None:
    dtype, ndim = operand.dtype, len(operand.shape)
    if dtype.kind not in "biu" or dtype.itemsize > 1:
        raise TypeError(
            f"{name} has type {dtype}, but lowgemm multiplies bool, int8 and uint8; "
            "convert it with .astype(), or call numpy.matmul"
        )
    if not 1 <= ndim <= MAX_DIMENSIONS:
        raise ValueError(f"{name} must have 1 to {MAX_DIMENSIONS} dimensions, got {ndim}")


def default_type(a: DType, b: DType) -> DType:
    return np.dtype(np.int32)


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
