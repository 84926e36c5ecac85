"""MKL-DNN's GEMMs from before version 1.0: column-major, with offsets that are added."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import lowgemm as lg
from lowgemm.api.adapters import CONTEXT, run
from lowgemm.compat.buffers import Matrix, remembered, whole
from lowgemm.model.arguments import count
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array

_INTEGERS = (int, np.integer)


class Status(enum.IntEnum):
    SUCCESS = 0
    OUT_OF_MEMORY = 1
    INVALID_ARGUMENTS = 3
    UNIMPLEMENTED = 5


class MkldnnError(ValueError):
    """A call that MKL-DNN would have answered with this `status`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return f"{self.status.name.lower()}: {self.args[1]}"


def sgemm(
    transa: str,
    transb: str,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: npt.ArrayLike,
    lda: int,
    b: npt.ArrayLike,
    ldb: int,
    beta: float,
    c: Array,
    ldc: int,
    bias: npt.ArrayLike | None = None,
) -> None:
    """c = alpha * op(a) @ op(b) + beta * c, plus `bias[i]` on row i, in float32."""
    try:
        if bias is not None and _single("beta", beta):
            raise MkldnnError(Status.UNIMPLEMENTED, f"a bias needs beta = 0, got {beta}")
        call = _setup("f4", "f4", transa, transb, "C", m, n, k, lda, ldb, ldc, alpha, beta, 0, 0)
        left, right, out = call.a.inside(a), call.b.inside(b), call.c.inside(c)
        if not call.alpha:  # BLAS does not read the operands then, so a NaN in them stays out
            left, right = left[:, :0], right[:0]
        offset = None if bias is None else call.offset._replace(name="bias").inside(bias)
        _blend(call, left, right, out, offset)
    except (TypeError, ValueError, MemoryError) as error:
        raise _with_status(error) from None


def _integer_gemm(
    b_type: npt.DTypeLike,
    transa: str,
    transb: str,
    offsetc: str,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: npt.ArrayLike,
    lda: int,
    ao: int,
    b: npt.ArrayLike,
    ldb: int,
    bo: int,
    beta: float,
    c: Array,
    ldc: int,
    co: npt.ArrayLike,
) -> None:
    """c = round(alpha * (op(a) + ao) @ (op(b) + bo) + beta * c + co), saturated to int32.

    `offsetc` is "F" to add `co[0]` everywhere, "C" to add `co[i]` or "R" to add `co[j]`.
    """
    try:
        call = _setup(
            "i1", b_type, transa, transb, offsetc, m, n, k, lda, ldb, ldc, alpha, beta, ao, bo
        )
        offset = call.offset.inside([co] if isinstance(co, _INTEGERS) else co)
        _blend(call, call.a.inside(a), call.b.inside(b), call.c.inside(c), offset)
    except (TypeError, ValueError, MemoryError) as error:
        raise _with_status(error) from None


gemm_s8u8s32 = functools.partial(_integer_gemm, np.uint8)
gemm_s8s8s32 = functools.partial(_integer_gemm, np.int8)
gemm_s8u8s32.__doc__ = gemm_s8s8s32.__doc__ = _integer_gemm.__doc__


class _Setup(NamedTuple):
    a: Matrix
    b: Matrix
    c: Matrix
    offset: Matrix
    alpha: float
    beta: float
    a_zero: int
    b_zero: int


@remembered
def _setup(
    a_type: str, b_type: npt.DTypeLike, transa: str, transb: str, offsetc: str, *numbers: Any
) -> _Setup:
    mode, c_type = _letter("offsetc", offsetc, "FCR"), "f4" if a_type == "f4" else "i4"
    orders = (_letter("transa", transa, "NT"), _letter("transb", transb, "NT"), "N")
    m, n, k = (count(name, whole(name, size)) for name, size in zip("mnk", numbers, strict=False))
    roles = (("a", a_type, (m, k)), ("b", b_type, (k, n)), ("c", c_type, (m, n)))
    matrices = []
    for role, order, ld in zip(roles, orders, numbers[3:6], strict=True):
        if whole(f"ld{role[0]}", ld) < 1:
            raise ValueError(f"ld{role[0]} must be at least 1, got {ld}")
        matrices.append(Matrix.of(*role, ld, row_major=order == "T", writes=role[0] == "c"))
    shape = {"F": (1, 1), "C": (m, 1), "R": (1, n)}[mode]
    offset, (a, b, c) = Matrix.of("co", c_type, shape, shape[1], row_major=True), matrices
    alpha, beta, ao, bo = numbers[6:]
    factors = _single("alpha", alpha), _single("beta", beta)
    return _Setup(a, b, c, offset, *factors, -whole("ao", ao), -whole("bo", bo))


def _blend(call: _Setup, a: Array, b: Array, c: Array, offset: Array | None) -> None:
    alpha, beta, a_zero, b_zero = call.alpha, call.beta, call.a_zero, call.b_zero
    # Then nothing needs rounding, so there is no stage unless it saturates.
    if alpha == 1.0 and beta in (0.0, 1.0):
        # Without a bias, kernels can write their sums straight to `c`.
        bias = None if offset is not None and offset.size == 1 and not offset.item() else offset
        try:
            run(CONTEXT, a, b, c, a_zero, b_zero, bias, None, None, "raise", beta == 1.0, None)
            return
        except OverflowError:
            pass
    contents = () if offset is None else (offset.shape, offset.dtype, offset.tobytes())
    run(CONTEXT, a, b, c, a_zero, b_zero, None, _stage(alpha, beta, *contents))


@functools.lru_cache(maxsize=16)
def _stage(alpha: float, beta: float, *offset: Any) -> lg.Blend:
    return lg.Blend(alpha, beta, np.ndarray(*offset) if offset else 0)


def _letter(name: str, given: Any, allowed: str) -> str:
    letter = given.decode("latin-1") if isinstance(given, bytes) else given
    if not isinstance(letter, str) or letter.upper() not in tuple(allowed):
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {given!r}")
    return letter.upper()


@standard_floats()
def _single(name: str, given: Any) -> float:
    is_number = isinstance(given, int | float | np.integer | np.floating)
    if not (is_number and abs(float(given)) <= 3.4e38):
        raise TypeError(f"{name} must be a finite float32 number, got {given!r}")
    return float(np.float32(given))


def _with_status(error: Exception) -> MkldnnError:
    if isinstance(error, MkldnnError):
        return error
    short = isinstance(error, MemoryError)
    return MkldnnError(Status.OUT_OF_MEMORY if short else Status.INVALID_ARGUMENTS, str(error))
