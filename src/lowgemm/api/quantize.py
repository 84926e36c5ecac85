"""`quantize`: real numbers to integers, by the range of each tensor, slice or group."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index

from lowgemm.model.arguments import count, finite_floats, width
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array
from lowgemm.model.quantized import Quantized, code_range

_LEAST_SCALE = np.finfo(np.float32).tiny


@standard_floats()
def quantize(
    x: npt.ArrayLike,
    *,
    bits: int = 8,
    signed: bool = True,
    symmetric: bool = True,
    axis: int | None = None,
    group: int | None = None,
) -> Quantized:
    """Round `x` to the nearest of `2**bits` evenly spaced values. Zero is always one of them.

    Args:
        bits: 8 or 4.
        signed: Whether the values are int8 or uint8.
        symmetric: Whether the zero point is the middle of the range, which is 0 if it is signed.
            Otherwise the values stretch from the least of `x` to the greatest.
        axis: The axis that keeps its own scales. By default there is one scale.
        group: Give each run of this many elements its own scale. Runs go along the last axis, or
            along the one before it if `axis` is the last.
    """
    reals, codes = finite_floats("x", x), code_range(width(bits, (8, 4)), signed)
    axis = None if axis is None else normalize_axis_index(axis, reals.ndim, "axis")
    along = reals.ndim - 1 - (axis == reals.ndim - 1)
    if group is not None and (not count("group", group) or along < 0):
        raise ValueError(
            f"group={group} must be positive, with an axis to run along in shape {reals.shape}"
        )

    def extreme(pick: np.ufunc) -> Array:
        if group and reals.size:
            found = pick.reduceat(reals, np.arange(0, reals.shape[along], group), along)
        elif group:
            found = reals[(slice(None),) * along + (slice(None, None, group),)]
        else:
            others = tuple(i for i in range(reals.ndim) if i != axis)
            found = pick.reduce(reals, others, keepdims=axis is not None, initial=0)
        return np.asarray(pick(found, 0), np.float64)

    low, high, middle = extreme(np.minimum), extreme(np.maximum), (codes.low + codes.high + 1) // 2
    if symmetric:
        step = np.maximum(high, -low) / (codes.high - middle)
    else:
        step = (high - low) / (codes.high - codes.low)
    scale = np.where(step > 0, np.maximum(step, _LEAST_SCALE), 1).astype(np.float32)
    zero = np.where(symmetric, middle, np.rint(codes.low - low / scale).clip(*codes))

    dtype = np.int8 if signed else np.uint8
    values, zero, along = np.zeros(reals.shape, dtype), zero.astype(dtype), along if group else -1
    result = Quantized(values, scale, zero, bits=bits, group=group, group_axis=along)
    steps = np.rint(reals / result.spread(scale)) + result.spread(result.zero)
    values[...] = np.clip(steps, *codes)
    return result
