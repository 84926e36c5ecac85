"""Multiplying an encoded operand: a block at a time is decoded, so memory stays bounded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lowgemm.cpu.binding import progress
from lowgemm.dispatch.planning import is_huge
from lowgemm.dispatch.true_sums import finishing
from lowgemm.model import formats
from lowgemm.model.call import Call
from lowgemm.model.encoded import Encoded
from lowgemm.model.formats import I32, I64, Format
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import Range, Ranges

_BLOCK_BYTES = 8 << 20
_CACHED_BYTES = 512 << 10  # for a block that is used too few times to pay for leaving L2
_FEW = 64
_SIDE = 2048  # of a block, from which each value is multiplied far more often than it is decoded


def multiply(call: Call, run: Callable[[Call], Any]) -> Any:
    """The sums are formed apart from `out`, and then pass through the call as a bias."""
    a, b = call.a, call.b.plain() if isinstance(call.b, PackedMatrix) else call.b
    format = _sums(call)
    if format is None:  # only a wide operand, or a huge zero point, can need more than int64
        return run(call._replace(a=np.asarray(a), b=np.asarray(b)))
    (m, k), n = (1, *a.shape)[-2:], b.shape[-1] if b.ndim > 1 else 1
    is_symmetric = isinstance(a, Encoded) and a.is_transpose_of(b)
    total, done = np.zeros(call.shape, format.dtype), 0
    for rows, depth, columns in _blocks(a, b, m, n, k):
        left = np.asarray(_part(a, rows, depth))
        mirrors = is_symmetric and rows == columns
        right = left.T if mirrors else np.asarray(_part(b, *(depth, columns)[: min(b.ndim, 2)]))
        cuts: Any = (..., *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
        place = total[cuts]
        a_zero = _zero_part(call.a_zero, -2, rows) if a.ndim > 1 else call.a_zero
        b_zero = _zero_part(call.b_zero, -1, columns) if b.ndim > 1 else call.b_zero
        options = {"dtype": format, "overflow": "wrap", "kernel": call.kernel}
        if mirrors:  # only a new result is computed as one triangle
            place += run(Call(left, right, None, a_zero, b_zero, **options))
        else:
            run(Call(left, right, place, a_zero, b_zero, accumulate=True, **options))
        progress.reach(done := done + place.size * left.shape[-1])
    if call.bias is not None:
        total += np.asarray(call.bias).astype(total.dtype)
    if call.out is None and not call.output and format == call.result:
        return total[()]
    return run(finishing(call, total, lambda shape, format: np.empty(shape, format.dtype)))


def _sums(call: Call) -> Format | None:
    """The narrowest format that holds them, bias included."""
    if call.is_float:
        return call.sums
    if any(map(is_huge, call.arrays)):
        return None

    def span(x: Any) -> Range:
        if isinstance(x, Encoded | PackedMatrix):
            return x.span if isinstance(x, Encoded) else x.values
        if isinstance(x, np.ndarray) and x.itemsize == 1:
            return Range.of_format(formats.of(x))
        return Range.of_values(0 if x is None else x)

    ranges = Ranges(*map(span, call._replace(out=None).arrays))
    options = (I64,) if call.result == I64 else (I32, I64)
    return next((x for x in options if call.a.shape[-1] <= ranges.safe_depth(x)), None)


def _blocks(a: Any, b: Any, m: int, n: int, k: int) -> Iterator[tuple[slice, ...]]:
    """Rows, depth and columns. A plain operand is not cut along its own axis."""
    sides = ((a, m), (b, n))
    nbytes = _CACHED_BYTES if min(m, n) <= _FEW else _BLOCK_BYTES
    room = nbytes // max(math.prod(a.shape[:-2]), math.prod(b.shape[:-2]), 1)
    lines = max(size for x, size in sides if isinstance(x, Encoded))
    depth = min(k, max(room // max(min(lines, _SIDE), 1) // 64 * 64, 64))
    most = max(room // max(depth, 1), 1)
    rows, columns = (most if isinstance(x, Encoded) else size for x, size in sides)
    cuts = (
        [slice(start, start + step) for start in range(0, size, max(step, 1))]
        for size, step in ((m, rows), (k, depth), (n, columns))
    )
    return itertools.product(*cuts)


def _part(operand: Any, *last_axes: slice) -> Any:
    return operand[(*[slice(None)] * (operand.ndim - 2), *last_axes[-operand.ndim :])]


def _zero_part(zero: Any, axis: int, cut: slice) -> Any:
    if np.ndim(zero) < -axis or zero.shape[axis] == 1:
        return zero
    return zero[(..., cut, *[slice(None)] * (-1 - axis))]
