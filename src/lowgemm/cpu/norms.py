"""The squared norm of each row of an 8-bit matrix."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import compiler, shuffles
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I16, I32, I64, POINTER, DType, Value
from lowgemm.cpu.kernels.reader import Reader
from lowgemm.cpu.runtime.cpython import NdArray, extent
from lowgemm.model.problem import Array

_RUN = 1 << 15  # 255 * 255 times this fits int32


@dataclass(frozen=True)
class SquaredNorms(Routine):
    dtype: DType
    contiguous: bool

    parameters = (POINTER, POINTER)  # two arrays: the matrix, and int64 for each of its rows

    def emit(self, f: Function, *arrays: Value) -> None:
        matrix, norms = (Ref(f, array, NdArray) for array in arrays)
        (rows, down), (depth, across) = (extent(matrix, f.constant(i)) for i in (0, 1))
        reader, lanes = Reader(self.dtype, self.dtype, I16), self.target.vector_bytes // 2
        first, to = matrix.data, norms.data
        with f.loop(0, rows) as row:
            total = f.variable(0)
            with f.loop(0, depth, _RUN) as start:
                acc = f.variable(f.constant(0, I32, lanes // 2))
                for span in f.spans((depth - start).min(_RUN), [lanes], tail=lanes):
                    address = first + row * down + (start + span.start) * across
                    x = reader.load(
                        f, address, lanes, span.count, None if self.contiguous else across
                    ).to(I32)
                    squares = x * x
                    acc.set(
                        acc
                        + (
                            squares.shuffle(range(0, lanes, 2))
                            + squares.shuffle(range(1, lanes, 2))
                        )
                    )
                total.set(total + shuffles.reduce(acc.get(), Value.__add__).to(I64))
            f.store(to + row * I64.itemsize, total.get())


@functools.cache
def _compiled(dtype: DType, contiguous: bool) -> Any:
    address = compiler.address(SquaredNorms(isa.best().target, dtype, contiguous))
    return ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(address)


def squared_norms(matrix: Array) -> Array:
    norms = np.empty(len(matrix), np.int64)
    _compiled(matrix.dtype, matrix.strides[1] == 1)(matrix, norms)
    return norms
