"""Turning a layer's weight matrix into `Weights`.

Plain int8 rows ruin models whose activations have outliers. Three steps cure that with no
calibration data: take out the mean of each column, which the layer applies in float; balance the
columns between weight and input; and rotate both, which spreads an outlier over its block.

The mean and the balance are shared by all outputs, so each is held back where it would make an
output's error large against that output's own weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowgemm.model import formats
from lowgemm.model.formats import E2M1, Array
from lowgemm.model.quantized import Quantized
from lowgemm.model.weights import (
    GROUP_UNIT,
    Weights,
    block_sizes,
    hadamard,
    levels,
    pair_sizes,
    zero_steps,
)

_CHUNK = 1 << 16  # weights handled at once, so that temporaries stay in cache
_LEAST_BALANCE = 1e-2  # of the greatest; a dead column must not blow its weights up
_SHRINKS = (1.0, 0.93, 0.86)  # of a group's range, tried at 4 bits
_LEAST_SCALE = np.finfo(np.float32).smallest_subnormal

_MOST_SAY = 2  # in the mean and the balance, a row counts as at most this many median rows
# Of a row's norm, when the mean is taken out of it. Many rows grow a little and still gain, as
# inputs have outliers where the mean does: at 1, GPT-2's KL divergence is nearly tripled.
_MOST_GROWTH = 1.2
_MOST_HARM = 1.5  # an output's error on white inputs, over what it is with no conditioning
# Added to the squared balance, in units of its mean. With the last, no harm can pass
# _MOST_GROWTH * sqrt(1 + 1 / 2), which is under _MOST_HARM.
_FLOORS = np.array([0, *2.0 ** np.arange(-8, 2)])


def _chunks(weight: Array) -> Iterator[tuple[slice, Array]]:
    """Copies of a few rows at a time, in float64, where no square overflows or vanishes."""
    rows = max(_CHUNK // max(weight.shape[1], 1), 1)
    for start in range(0, len(weight), rows):
        part = slice(start, start + rows)
        yield part, weight[part].astype(np.float64)


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))


def _residuals(weight: Array, mean: Array, centred: Array) -> Iterator[tuple[slice, Array]]:
    for part, rows in _chunks(weight):
        rows -= mean
        rows[~centred[part]] = weight[part][~centred[part]]
        yield part, rows


def _mean_and_balance(weight: Array) -> tuple[Array, Array, Array]:
    """Also returns, between them, which rows the mean is to be taken out of."""
    norms = np.concatenate([_norms(rows) for _, rows in _chunks(weight)])
    alive = norms > 0
    median = np.quantile(norms[alive], 0.5, method="lower") if alive.any() else 1
    say = np.minimum(_MOST_SAY * median / np.where(alive, norms, np.inf), 1)
    mean = sum(say[part] @ rows for part, rows in _chunks(weight)) / max(say.sum(), 1)
    mean = np.asarray(mean, np.float32).astype(np.float64)  # as it will be stored
    shared = np.concatenate([rows @ mean for _, rows in _chunks(weight)])
    centred = alive & (norms**2 - 2 * shared + mean @ mean < (_MOST_GROWTH * norms) ** 2)

    def squares() -> Iterator[tuple[slice, Array]]:
        return ((part, np.square(x, out=x)) for part, x in _residuals(weight, mean, centred))

    energy = sum(say[part] ** 2 @ rows for part, rows in squares())
    spread = (energy / max(np.max(energy), np.finfo(np.float64).tiny)) ** 0.25
    squared = np.maximum(spread, _LEAST_BALANCE) ** 2
    # An output's error grows as |x * balance| * |residual / balance|. So a row suffers if its
    # weights lie in columns that the others hardly use, and a floor under the balance spares it.
    options = squared[:, None] + _FLOORS * squared.mean()
    costs = options.mean(0) / options
    harmless = np.ones(len(_FLOORS), bool)
    for part, rows in squares():
        harmless &= (rows @ costs <= (_MOST_HARM * norms[part, None]) ** 2).all(0)
    balance = np.sqrt(options[:, harmless.argmax()])
    return mean, centred, balance / balance.min()  # dividing by it must not overflow a scale


def from_floats(
    weight: Array, bits: int, group: int, condition: bool, small_pairs: bool, **rest: Any
) -> Weights:
    (rows, depth), rotated = weight.shape, bool(condition) and weight.size > 0
    weight = np.ascontiguousarray(weight)  # it is read by rows, several times
    mean, centred = np.zeros(depth), np.zeros(rows, bool)
    balance = divisor = np.ones(depth, np.float32)
    if rotated:
        mean, centred, spread = _mean_and_balance(weight)
        # Each side takes the root of the block size, which makes the rotation orthonormal.
        balance = (spread / np.sqrt(block_sizes(depth))).astype("f4")
        divisor = (balance * block_sizes(depth)).astype("f4")

    codes, scale = np.empty(weight.shape, "u1" if group else "i1"), np.empty(rows, np.float32)
    shape = (rows, -(-depth // group) if group else 0)
    group_scale, group_zero = np.empty(shape, np.float16), np.empty(shape, np.uint8)
    for part, residual in _residuals(weight, mean, centred):
        # Rows of any size are brought near 1, so that float32 serves for the rest.
        size = _norms(residual)
        residual *= 1 / np.where(size, size, 1)[:, None]
        plain = residual.astype(np.float32) / divisor
        plain = np.ascontiguousarray(hadamard(plain)) if rotated else plain
        step = (
            (pair_sizes(plain) if small_pairs else abs(plain).max(1, initial=0))
            / levels(bits)
            * size
        )
        # A subnormal scale is coarse, and must be rounded up for the codes to fit.
        scale[part] = np.where(size, step + _LEAST_SCALE, 0)
        plain *= (size / np.maximum(scale[part], _LEAST_SCALE)).astype(np.float32)[:, None]
        if group:
            codes[part], group_scale[part], group_zero[part] = _fit_groups(plain, bits, group)
        else:
            codes[part] = np.rint(plain)
    return Weights(
        codes,
        scale,
        balance=balance,
        mean=mean.astype(np.float32),
        centred=centred,
        rotated=rotated,
        bits=bits,
        group=group,
        group_scale=group_scale if group else None,
        group_zero=group_zero if group else None,
        **rest,
    )


def _fit_groups(plain: Array, bits: int, group: int) -> tuple[Array, Array, Array]:
    """Codes, scales and zero points with the least squared error of those tried."""
    (rows, depth), top, fine = plain.shape, 2**bits - 1, zero_steps(bits)
    # One group in each column, so that every reduction runs over long rows.
    x = np.pad(plain, ((0, 0), (0, -depth % group)), "edge" if depth else "constant")
    x = x.reshape(-1, group).T.copy()
    low, high, mean = x.min(0, initial=0), x.max(0, initial=0), x.mean(0)

    def encode(scale: Array, start: Array) -> tuple[Array, Array, Array]:
        """For the nearest grid that can be stored, of that step and from that value."""
        scale = np.maximum(scale, np.float32(2**-14)).astype(np.float16).astype(np.float32)
        zero = np.rint(-start / scale * fine).clip(0, 255) / np.float32(fine)
        return np.rint(x / scale + zero).clip(0, top), scale, zero

    def refit(codes: Array) -> tuple[Array, Array]:
        """The least-squares line through each group's values, against their codes."""
        middle = codes.mean(0)
        centred = codes - middle
        slope = (centred * x).sum(0) / np.maximum(np.square(centred).sum(0), np.float32(1e-9))
        return slope, mean - slope * middle

    tried = [encode((high - low) / top, low)]
    for shrink in _SHRINKS if bits == 4 else ():
        width = (high - low) * shrink
        fit = encode(width / top, (high + low - width) / 2)
        for _ in range(2):
            fit = encode(*refit(fit[0]))
        tried.append(fit)
    errors = [np.square((codes - zero) * scale - x).sum(0) for codes, scale, zero in tried]
    best = np.argmin(errors, 0)
    codes, scale, zero = (np.choose(best, x).T.reshape(rows, -1) for x in zip(*tried, strict=True))
    return codes[:, :depth], scale, zero * fine


def from_quantized(weight: Quantized, **rest: Any) -> Weights:
    """With exactly the given values, scales and zero points."""
    (rows, depth), values = weight.shape, weight.values
    layout: dict[str, Any] = {"group": weight.group, "group_axis": weight.group_axis}
    if formats.of(values) == E2M1:  # in halves, its values are whole numbers up to 12
        halves = (values.astype(np.float32) * 2).astype(np.int8)
        return from_quantized(
            Quantized(halves, weight.scale / 2, 2 * weight.zero, **layout), **rest
        )
    if weight.bits == 2 and (weight.group or 16) % 16:  # four steps of K would not share a byte
        return from_quantized(
            Quantized(values, weight.scale, weight.zero, bits=4, **layout), **rest
        )
    if values.itemsize > 1:
        raise TypeError(f"a Quantized weight must hold int8 or uint8, got {values.dtype}")
    scale, zero = (np.array(x, ndmin=2) for x in (weight.scale, weight.zero.astype(np.int64)))
    if zero.size and (zero == zero.flat[0]).all():
        zero = zero[:1, :1]
    group = weight.group if weight.group_axis in (1, -1) else None
    if weight.group and not group:  # groups of rows: each row has its group's parameters
        scale, zero = weight.spread(scale), weight.spread(zero)
    balance = np.ones(depth, np.float32)
    if not group and len(scale) == 1:  # a scale for each input moves over to the input
        balance, scale = balance * scale[0], np.ones((1, 1), np.float32)
    if not group and max(scale.shape[1], zero.shape[1]) > 1:
        raise ValueError(
            f"a weight's scale {scale.shape} and zero {zero.shape} "
            "may vary along its inputs only in groups"
        )
    common = {"balance": balance, "rotated": False, **rest}
    common |= {"mean": np.zeros(depth, np.float32), "centred": np.zeros(rows, bool)}

    shift = 2 ** (weight.bits - 1) * (values.dtype.kind == "i")  # to unsigned codes
    if weight.bits == 8 and not group and (zero + shift == 128).all():
        codes = (values.astype(np.int16) + (shift - 128)).astype(np.int8)
        return Weights(codes, np.broadcast_to(scale[:, 0], rows).astype(np.float32), **common)

    group = check_group(group, depth)
    group += group % 16 * (weight.bits == 2)  # only if it covers a whole row
    shape, zero = (rows, -(-depth // group)), (zero + shift) * zero_steps(weight.bits)
    if ((zero < 0) | (zero > 255)).any():
        raise ValueError(
            f"a weight's zero points must lie in the range of its {weight.bits}-bit values"
        )
    # Groups are added up in float32. So that this cannot overflow, the row's scale takes over the
    # exponent of its greatest group scale, which is exact. It is 0 for a row of zeros, whose sums
    # might not cancel exactly against its zero points.
    scale = np.broadcast_to(scale, shape)
    exponent = np.frexp(abs(scale).max(1, initial=0))[1] - 1
    alive = (values != weight.spread(weight.zero)).any(1)
    return Weights(
        (values.astype(np.int16) + shift).astype(np.uint8),
        np.ldexp(alive.astype(np.float32), exponent),
        bits=weight.bits,
        group=group,
        group_scale=np.ldexp(scale, -exponent[:, None]).astype(np.float32),
        group_zero=np.broadcast_to(zero, shape).astype(np.uint8),
        **common,
    )


def check_group(group: int | None, depth: int) -> int:
    """The group size to store. None, like any size that covers a row, makes each row one group."""
    if group is None or group >= depth:
        return max(-(-depth // GROUP_UNIT), 1) * GROUP_UNIT
    if not group or group % GROUP_UNIT:
        raise ValueError(f"group must be a positive multiple of {GROUP_UNIT}, got {group}")
    return group


def check_bits(bits: Any, group: int | None) -> int:
    if isinstance(bits, bool) or bits not in (8, 7, 4):
        raise ValueError(f"bits must be 8, 7 or 4, got {bits!r}")
    if bits == 7 and group is not None:
        raise ValueError(f"7 bits are for speed, which groups would cost; got group={group!r}")
    return int(bits)
