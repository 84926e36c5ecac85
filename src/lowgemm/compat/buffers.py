"""Seeing flat buffers as matrices, after checking that they are long enough."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lowgemm.api.adapters import flat_buffers
from lowgemm.model.arguments import as_array, integers
from lowgemm.model.formats import Array, DType

_IMMUTABLE = (int, float, str, bytes, type, type(None), np.number, np.bool_, np.dtype)


def whole(name: str, given: Any) -> int:
    """An integer, which C would also pass by pointer: as an array of one element."""
    try:
        return operator.index(given.item() if isinstance(given, np.ndarray) else given)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an integer, got {given!r}") from None


def flag(name: str, given: Any) -> bool:
    if not isinstance(given, int | np.integer | np.bool_) or given not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {given!r}")
    return bool(given)


def typed(name: str, given: Any, dtype: npt.DTypeLike, writes: bool = False) -> Array:
    """An array of that type. One that is only read may also be a list of such values."""
    wanted = np.dtype(dtype)
    if isinstance(given, list | tuple) and not writes:
        values = np.asarray(given) if wanted.kind == "f" else integers(name, given)
        if wanted.kind != "f" and (values.astype(wanted) != values).any():
            raise ValueError(f"{name} has values that do not fit {wanted}")
        return values.astype(wanted)
    if writes and not isinstance(given, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array to write into, got {type(given).__name__}")
    array = np.asarray(given) if writes else as_array(name, given)
    if array.dtype != wanted and array.dtype.newbyteorder() != wanted:
        raise TypeError(f"{name} must have type {wanted}, got {array.dtype}")
    if writes and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return array


def flat(name: str, given: Any, dtype: npt.DTypeLike, length: int, writes: bool = False) -> Array:
    """The first `length` elements of a flat buffer."""
    array = typed(name, given, dtype, writes)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a flat buffer, got shape {array.shape}")
    if len(array) < length:
        raise ValueError(
            f"{name} has {len(array)} elements, but its sizes and stride need {length}"
        )
    return array[:length]


class Matrix(NamedTuple):
    """Where a matrix lies in a flat buffer. The last line need not be padded out to the stride."""

    name: str
    dtype: DType
    length: int
    shape: tuple[int, int]
    strides: tuple[int, int]
    writes: bool
    native: bytes

    @classmethod
    def of(
        cls,
        name: str,
        dtype: npt.DTypeLike,
        shape: tuple[int, int],
        ld: Any,
        *,
        row_major: bool,
        writes: bool = False,
    ) -> Matrix:
        """From BLAS's leading dimension."""
        (lines, length), size = shape if row_major else shape[::-1], np.dtype(dtype).itemsize
        ld = whole(f"ld{name}", ld)
        if ld < length:
            raise ValueError(f"ld{name} must be at least {length}, got {ld}")
        ld = ld if lines > 1 and length else length  # unused then, however large it is
        strides = (ld * size, size) if row_major else (size, ld * size)
        layout = np.dtype(dtype), ld * (lines - 1) + length if lines else 0, shape, strides, writes
        return cls(name, *layout, flat_buffers.layout(*layout))

    def inside(self, given: Any) -> Array:
        view: Array | None = flat_buffers.as_matrix(given, self.native)
        if view is not None:
            return view
        name, dtype, length, shape, strides, writes, _ = self
        buffer = flat(name, given, dtype, length, writes)
        steps = [stride // dtype.itemsize * buffer.strides[0] for stride in strides]
        return np.lib.stride_tricks.as_strided(buffer, shape, steps)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def remembered[Checked](check: Callable[..., Checked]) -> Callable[..., Checked]:
    """Checking a dozen numbers takes longer than a small product, so each set is checked once."""

    @functools.lru_cache(maxsize=256, typed=True)
    def cached(*numbers: Any) -> Checked:
        if not _is_immutable(numbers):  # a tensor hashes as its identity, whatever it holds
            raise TypeError
        return check(*numbers)

    def checked(*numbers: Any) -> Checked:
        try:
            return cached(*numbers)
        except TypeError:  # an argument cannot be remembered, or this raises the error again
            pass
        return check(*numbers)

    return checked
