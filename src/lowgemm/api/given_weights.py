"""Turning weights that come quantized into `Weights`, with just their codes, scales and zeros.

They cannot be rotated, so outliers are kept harmless by a scale for each group of an input row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowgemm.api.conditioning import check_group, check_shape
from lowgemm.model import formats
from lowgemm.model.formats import E2M1, Array
from lowgemm.model.quantized import Quantized, float32_range
from lowgemm.model.weights import INPUT_GROUPS, Weights, group_unit, zero_steps

ARRAYS = ("codes", "scale", "zero", "offset")
_LONGEST_CUT = 256  # a group beyond it was chosen for speed or for size


class Groups(NamedTuple):
    """Stands for `(codes - zero) * scale + offset`, where one of `zero` and `offset` is None."""

    codes: Array  # (out, in), uint8
    bits: int
    size: int  # of a group along a row
    scale: Array  # (out, groups)
    zero: Array | None = None  # likewise
    offset: Array | None = None

    def changed(self, change: Callable[[Array], Array]) -> Groups:
        arrays = {name: getattr(self, name) for name in ARRAYS}
        return self._replace(**{name: x if x is None else change(x) for name, x in arrays.items()})  # type: ignore[arg-type]


def from_groups(given: Groups, condition: bool = True) -> Weights:
    check_shape(given.codes.shape)
    (rows, depth), scale, zero, offset = given.codes.shape, *given[3:]
    # Wider codes allow shorter groups, and hold the same values.
    fitting = (
        x for x in (given.bits, 4, 6, 8) if x >= given.bits and not given.size % group_unit(x)
    )
    bits = next(fitting, given.bits)
    group = check_group(given.size, depth, bits)
    # A longer group is cut into the longest pieces that inputs can follow.
    fits = (
        x for x in INPUT_GROUPS if not x % group_unit(bits) and (group >= depth or not group % x)
    )
    piece = next(fits, 0) if condition and group <= _LONGEST_CUT else 0
    of_piece = np.arange(0, depth, piece or group) // group

    if zero is not None:
        zero = zero.astype(np.int32) * zero_steps(bits)
        if ((zero < 0) | (zero > 255)).any():
            raise ValueError(
                f"a weight's zero points must lie in the range of its {given.bits}-bit values"
            )
    # Groups are added up in float32. So that this cannot overflow, the row's scale takes over the
    # exponent of its greatest factor, which is exact.
    factors = float32_range("scale", np.stack([scale] if offset is None else [scale, offset]))
    exponent = np.frexp(abs(factors).max((0, 2), initial=0))[1] - 1
    factors = np.ldexp(factors, -exponent[:, None]).astype(np.float32)[..., of_piece]
    factors = halves if ((halves := factors.astype(np.float16)) == factors).all() else factors
    return _unconditioned(
        given.codes,
        np.ldexp(_is_alive(given).astype(np.float32), exponent),
        np.ones(depth, np.float32),
        bits=bits,
        group=piece or group,
        group_scale=factors[0],
        group_zero=None if zero is None else zero.astype(np.uint8)[:, of_piece],
        group_offset=None if offset is None else factors[1],
        groups_inputs=bool(piece and rows),
    )


def _is_alive(given: Groups) -> Array:
    """A row of zeros gets a scale of 0, as its sums might not cancel exactly against its zeros."""
    alive = np.ones(len(given.codes), bool)
    if given.zero is not None and given.codes.size:
        suspects = np.flatnonzero(given.codes[:, 0] == given.zero[:, 0])
        groups = np.arange(given.codes.shape[1]) // given.size
        zeros = given.zero[suspects].astype(np.uint8)[:, groups]
        alive[suspects] = (given.codes[suspects] != zeros).any(1)
    return alive


def _unconditioned(codes: Array, scale: Array, balance: Array, **rest: Any) -> Weights:
    bias, mean, centred = np.zeros_like(scale), np.zeros_like(balance), np.zeros(len(codes), bool)
    return Weights(codes, scale, bias, balance, mean, centred, False, None, **rest)


def from_quantized(weight: Quantized, condition: bool) -> Weights:
    """Only a weight with groups is conditioned."""
    check_shape(weight.shape)
    (rows, depth), values = weight.shape, weight.values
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

    bits, shift = weight.bits, 2 ** (weight.bits - 1) * (values.dtype.kind == "i")  # to unsigned
    if formats.of(values) == E2M1:  # in halves, its values are whole numbers up to 12
        values, scale, zero = (values.astype(np.float32) * 2).astype(np.int8), scale / 2, 2 * zero
        bits, shift = (8, 128) if zero.any() else (5, 12)
    if bits == 8 and not group and (zero + shift == 128).all():
        codes = (values.astype(np.int16) + (shift - 128)).astype(np.int8)
        return _unconditioned(codes, np.broadcast_to(scale[:, 0], rows).astype(np.float32), balance)
    size = group if group and group < depth else check_group(None, depth, bits)
    scale, zero = (np.broadcast_to(x, (rows, -(-depth // size))) for x in (scale, zero + shift))
    groups = Groups(values.view(np.uint8) + np.uint8(shift), bits, size, scale, zero)
    return dataclasses.replace(from_groups(groups, condition and bool(group)), balance=balance)
