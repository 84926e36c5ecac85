"""Turning a layer's float weights into `Weights`.

Plain int8 rows ruin models whose activations have outliers. Three steps cure that with no
calibration data: take out the mean of each column, which the layer applies in float; balance the
columns between weight and input; and rotate both, which spreads an outlier over its block.

The mean and the balance are shared by all outputs, so each is held back where it would make an
output's error large against that output's own weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowgemm.cpu.operands.fitting_groups import fit_groups
from lowgemm.cpu.operands.rounding_weights import FloatWeight
from lowgemm.model import devices, formats
from lowgemm.model.arguments import as_array, count, width
from lowgemm.model.formats import F32, FLOATS, I8, Array
from lowgemm.model.quantized import float32_range
from lowgemm.model.weights import (
    MAX_FEATURES,
    Weights,
    block_sizes,
    group_unit,
    levels,
)

_DEFAULT_GROUPS = {4: 32, 5: 64, 6: 64}  # by bits
_LEAST_BALANCE = 1e-2  # of the greatest; a dead column must not blow its weights up

_MOST_SAY = 2  # in the mean and the balance, a row counts as at most this many median rows
# Of a row's norm, when the mean is taken out of it. Many rows grow a little and still gain, as
# inputs have outliers where the mean does: at 1, GPT-2's KL divergence is nearly tripled.
_MOST_GROWTH = 1.2
_MOST_HARM = 1.5  # an output's error on white inputs, over what it is with no conditioning
# Added to the squared balance, in units of its mean. With the last, no harm can pass
# _MOST_GROWTH * sqrt(1 + 1 / 2), which is under _MOST_HARM.
_FLOORS = np.array([0, *2.0 ** np.arange(-8, 2)])


def _mean_and_balance(weight: FloatWeight, norms: Array) -> tuple[Array, Array, Array, Array]:
    """Also returns, after the mean, which rows it is taken out of, and the norms that they keep."""
    alive = norms > 0
    median = np.quantile(norms[alive], 0.5, method="lower") if alive.any() else 1
    say = np.minimum(_MOST_SAY * median / np.where(alive, norms, np.inf), 1)
    mean = weight.column_sums(say, squares=False) / max(say.sum(), 1)
    mean = mean.astype(np.float32)  # as it will be stored
    weight.centre(alive, mean)
    centred = alive & ((left := np.sqrt(weight.row_sums())) < _MOST_GROWTH * norms)
    weight.centre(centred, mean)

    energy = weight.column_sums(say**2, squares=True)
    spread = (energy / max(np.max(energy), np.finfo(np.float64).tiny)) ** 0.25
    squared = np.maximum(spread, _LEAST_BALANCE) ** 2
    # An output's error grows as |x * balance| * |residual / balance|. So a row suffers if its
    # weights lie in columns that the others hardly use, and a floor under the balance spares it.
    for floor in _FLOORS:
        option = squared + floor * squared.mean()
        if (weight.row_sums(option.mean() / option) <= (_MOST_HARM * norms) ** 2).all():
            break
    # Dividing by it must not overflow a scale.
    return mean, centred, np.where(centred, left, norms), np.sqrt(option / option.min())


def row_norms(weight: Any) -> Array:
    return np.asarray(np.sqrt(FloatWeight([float_matrix(weight)]).row_sums()))


def float_matrix(weight: Any) -> Array:
    """In its own type, if that is a float. It is copied only where it has gaps."""
    host = devices.to_host(weight)
    array = as_array("weight", host.detach() if hasattr(host, "detach") else host)
    array = array if formats.find(array.dtype) in FLOATS else float32_range("weight", weight)
    check_shape(array.shape)
    return np.ascontiguousarray(array)


def from_floats(
    parts: Sequence[Any],
    bits: int,
    group: int | None,
    condition: bool = True,
    small_sums: bool = False,
) -> Weights:
    """Of matrices that lie each below the last. It has no bias and no activation."""
    weight = FloatWeight([float_matrix(x) for x in parts])
    (rows, depth), norms = weight.shape, np.sqrt(weight.row_sums())
    for part in () if (norms <= np.finfo(np.float32).max).all() else parts:
        float32_range("weight", part)  # which names the culprit, if there is one
    group = _DEFAULT_GROUPS.get(check_bits(bits, group)) if group is None else count("group", group)
    group = 0 if group is None else check_group(group, depth, bits)

    mean, centred = np.zeros(depth, np.float32), np.zeros(rows, bool)
    balance = gains = np.asarray(np.ones(depth, np.float32))
    if rotated := bool(condition and rows and depth):
        mean, centred, norms, spread = _mean_and_balance(weight, norms)
        # Each side takes the root of the block size, which makes the rotation orthonormal.
        balance = (spread / np.sqrt(block_sizes(depth))).astype("f4")
        gains = (1 / (balance * block_sizes(depth))).astype("f4")

    codes, scale = np.empty(weight.shape, "u1" if group else "i1"), np.empty(rows, np.float32)
    shape = (rows, -(-depth // group) if group else 0)
    group_scale, group_zero = np.empty(shape, np.float16), np.empty(shape, np.uint8)
    for part, steps, scale[part] in weight.rounded(
        norms, gains, levels(bits), F32 if group else I8, rotates=rotated, small_sums=small_sums
    ):
        if group:
            codes[part], group_scale[part], group_zero[part] = fit_groups(steps, bits, group)
        else:
            codes[part] = steps
    return Weights(
        codes=codes,
        scale=scale,
        bias=np.zeros(rows, np.float32),
        balance=balance,
        mean=mean,
        centred=centred,
        rotated=rotated,
        activation=None,
        bits=bits,
        group=group,
        group_scale=group_scale if group else None,
        group_zero=group_zero if group else None,
    )


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[1] > MAX_FEATURES:
        raise ValueError(
            f"weight must have shape (out, in), with in up to {MAX_FEATURES}; got {shape}"
        )


def check_group(group: int | None, depth: int, bits: int) -> int:
    """The group size to store. None, like any size that covers a row, makes each row one group."""
    unit = group_unit(bits)
    if group is None or group >= depth:
        return max(-(-depth // unit), 1) * unit
    if not group or group % unit:
        raise ValueError(f"group must be a positive multiple of {unit}, got {group}")
    return group


def check_bits(bits: Any, group: int | None) -> int:
    if width(bits, (8, 7, 6, 5, 4)) == 7 and group is not None:
        raise ValueError(f"7 bits are for speed, which groups would cost; got group={group!r}")
    return int(bits)
