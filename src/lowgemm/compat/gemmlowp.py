"""gemmlowp's `EightBitIntGemm`. Offsets are added, and a true `transpose_*` means row-major."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
import numpy.typing as npt

import lowgemm as lg
from lowgemm.api.adapters import CONTEXT, run
from lowgemm.compat.buffers import Matrix, flag, remembered, whole
from lowgemm.model.arguments import count, reals
from lowgemm.model.formats import Array
from lowgemm.model.stages import Stage


class BitDepthSetting(enum.IntEnum):
    A8B8 = 0
    A5B7 = 1  # computed exactly, as gemmlowp has done since 2017


def eight_bit_int_gemm(
    transpose_a: bool,
    transpose_b: bool,
    transpose_c: bool,
    m: int,
    n: int,
    k: int,
    a: npt.ArrayLike,
    a_offset: int,
    lda: int,
    b: npt.ArrayLike,
    b_offset: int,
    ldb: int,
    c: Array,
    c_offset: int,
    c_mult_int: int,
    c_shift: int,
    ldc: int,
    bit_depth: BitDepthSetting = BitDepthSetting.A8B8,
) -> None:
    """c = ((a + a_offset) @ (b + b_offset) + c_offset) * c_mult_int / 2**c_shift, in uint8."""
    stage, bias = _to_uint8(c_offset, c_mult_int, c_shift)
    orders, strides = (transpose_a, transpose_b, transpose_c), (lda, ldb, ldc)
    setup = _setup(np.uint8, m, n, k, a_offset, b_offset, bit_depth, *orders, *strides)
    _run(a, b, c, stage, bias, setup)


def eight_bit_int_gemm_float(
    transpose_a: bool,
    transpose_b: bool,
    transpose_c: bool,
    m: int,
    n: int,
    k: int,
    a: npt.ArrayLike,
    a_offset: int,
    lda: int,
    b: npt.ArrayLike,
    b_offset: int,
    ldb: int,
    c: Array,
    c_offset: float,
    ldc: int,
    bit_depth: BitDepthSetting = BitDepthSetting.A8B8,
) -> None:
    """c = ((a + a_offset) @ (b + b_offset)) * c_offset, in float32: here it is a multiplier."""
    orders, strides = (transpose_a, transpose_b, transpose_c), (lda, ldb, ldc)
    setup = _setup(np.float32, m, n, k, a_offset, b_offset, bit_depth, *orders, *strides)
    _run(a, b, c, _to_float(c_offset), None, setup)


def set_max_num_threads(n: int) -> None:
    """The same limit as `lowgemm.set_num_threads`."""
    lg.set_num_threads(n)


def free_persistent_resources() -> None:
    """Free workers and scratch, and put the thread limit back to its default."""
    lg.release()
    lg.set_num_threads(0)


@remembered
def _to_uint8(offset: int, multiplier: int, shift: int) -> tuple[Stage, int]:
    multiplier, shift = whole("c_mult_int", multiplier), whole("c_shift", shift)
    if not 0 <= shift <= 31:
        raise ValueError(f"c_shift must lie in 0..31, got {shift}")
    if not -(2**31) <= multiplier < 2**31:
        raise ValueError(f"c_mult_int must fit int32, got {multiplier}")
    scale = lg.Multiplier(multiplier, 31 - shift)
    return lg.Requantize(scale, dtype=np.uint8, rounding="single"), whole("c_offset", offset)


@remembered
def _to_float(multiplier: float) -> Stage:
    return lg.Dequantize(reals("c_offset", multiplier).item())


_Setup = tuple[Matrix, Matrix, Matrix, int, int]  # a, b, c and the two zero points


@remembered
def _setup(
    c_type: npt.DTypeLike,
    m: int,
    n: int,
    k: int,
    a_offset: int,
    b_offset: int,
    bit_depth: int,
    *storage: Any,
) -> _Setup:
    if not isinstance(bit_depth, int) or bit_depth not in tuple(BitDepthSetting):
        raise ValueError(f"bit_depth must be a BitDepthSetting, got {bit_depth!r}")
    m, n, k = count("m", m), count("n", n), count("k", k)
    roles = (("a", np.uint8, (m, k)), ("b", np.uint8, (k, n)), ("c", c_type, (m, n)))
    a, b, c = (
        Matrix.of(*role, ld, row_major=flag(f"transpose_{role[0]}", order), writes=role[0] == "c")
        for role, order, ld in zip(roles, storage[:3], storage[3:], strict=True)
    )
    return a, b, c, -whole("a_offset", a_offset), -whole("b_offset", b_offset)


def _run(a: Any, b: Any, c: Any, stage: Stage, bias: int | None, setup: _Setup) -> None:
    left, right, out, a_zero, b_zero = setup
    run(CONTEXT, left.inside(a), right.inside(b), out.inside(c), a_zero, b_zero, bias, stage)
