"""Turning a convolution's float filters into `FilterWeights`, with no calibration data."""

from __future__ import annotations

import numpy as np

from lowgemm.model.filter_weights import WIDE, FilterForm, FilterWeights
from lowgemm.model.formats import Array
from lowgemm.model.small_sums import MOST_ALIKE, alike_sums

_FEW_CHANNELS = 16
_DEAD = 1e-2  # of the median norm of a filter
_MANY_DEAD = 0.04  # of the filters
# Longer filters are rounded so that AVX2 can add up two steps in int16. That adds a tenth to
# ResNet-50's error, where doing it to all filters would add a third.
_LONG_TAPS = 512
_LEAST_SCALE = np.finfo(np.float32).smallest_subnormal


def is_sensitive(weight: Array) -> bool:
    """Whether 8 bits would harm a network.

    A filter of few channels has few errors to cancel each other. And where training has killed
    many filters, as in a ResNet's first layers, the rest respond faintly to large, steady inputs.
    """
    norms = np.sqrt(np.einsum("fhwc,fhwc->f", weight, weight, dtype=np.float64))
    dead = norms <= _DEAD * np.median(norms)
    return weight.shape[3] < _FEW_CHANNELS or bool(dead.mean() >= _MANY_DEAD)


def from_floats(weight: Array, form: FilterForm, bias: Array) -> FilterWeights:
    if is_sensitive(weight) and form._replace(bits=WIDE).levels > form.levels:
        form = form._replace(bits=WIDE)
    count, height, width, channels = form.shape
    largest = np.maximum(weight.max((1, 2, 3)), -weight.min((1, 2, 3))).astype(np.float64)
    if form.bits == 8:  # with room for each weight of a sum to be rounded up by 1
        summed = 2 if height * width * channels >= _LONG_TAPS else 1
        sums = alike_sums(weight.reshape(count, -1).astype(np.float64), summed)
        largest = sums * form.levels / (MOST_ALIKE - 2 * summed)
    # A subnormal scale is coarse, and must be rounded up for the codes to fit.
    scale = np.where(largest, largest / form.levels + _LEAST_SCALE, 0).astype(np.float32)
    steps = weight / np.maximum(scale, _LEAST_SCALE)[:, None, None, None]
    steps = steps.reshape(count, -1, channels).clip(-form.levels, form.levels)
    codes = _keeping_sums(steps, axis=1 if height * width > 1 else 2)
    return FilterWeights(form, codes.astype(form.format.dtype).reshape(form.shape), scale, bias)


def _keeping_sums(steps: Array, axis: int) -> Array:
    """Rounded so that errors along an axis cancel: those nearest to a tie go the other way.

    Neighbouring pixels are alike and rectified channels are all positive, so a filter's error is
    mostly its input's mean times that sum of errors.
    """
    codes = np.rint(steps)
    errors = steps - codes
    missing = np.rint(errors.sum(axis, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(missing), axis, "stable"), axis, "stable")
    return np.asarray(codes + np.sign(missing) * (ranks < abs(missing)))
