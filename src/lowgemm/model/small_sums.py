"""Weights whose products with any bytes can be added up in int16.

AVX2 multiplies bytes as they are only into int16. A *step* takes four weights of a row, and adds
the products of the first two into one sum and of the last two into another, with saturation. The
more steps can share those sums before they are widened, the faster it is.
"""

from __future__ import annotations

import numpy as np

from lowgemm.model.formats import I8, SMALL_PAIRS, SMALL_SUMS, Array, Format

STEP = 4
MOST_ALIKE = 128  # the sum of weights of one sign, whose products with unsigned bytes fit
MOST_MAGNITUDES = 258  # the sum of magnitudes of weights, whose products with -127..127 fit
# For a linear layer. A fourth would gain 8% in speed, but need weights a fifth coarser still.
SUMMED_STEPS = 3


def _sums(rows: Array, steps: int) -> Array:
    """Of the values that share an int16 over so many steps. Those past the end count as 0."""
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % (steps * STEP))))
    pairs = np.add(padded[:, ::2], padded[:, 1::2], dtype=np.result_type(rows, np.int16))
    pairs = pairs.reshape(len(rows), padded.shape[1] // (steps * STEP), steps, 2)
    return np.asarray(sum(pairs[:, :, step] for step in range(steps)))


def alike_sums(rows: Array, steps: int) -> Array:
    """For each row, the greatest magnitude of such a sum of its positive or its negative values.

    Up to `MOST_ALIKE`, that many steps fit int16.
    """
    sides = _sums(np.maximum(rows, 0), steps), -_sums(np.minimum(rows, 0), steps)
    return np.asarray(np.maximum(*sides).max((1, 2), initial=0))


def format_of(codes: Array) -> Format:
    """For a linear layer: `SMALL_SUMS` if it can be, else `SMALL_PAIRS`, and else int8."""
    count = max((1 << 16) // max(codes.shape[1], 1), 1)  # most layers fail in their first rows
    whole = codes.shape[1] - codes.shape[1] % (SUMMED_STEPS * STEP)  # the rest go one at a time
    greatest = 0
    for rows in (codes[first : first + count] for first in range(0, len(codes), count)):
        if alike_sums(rows, 1).max() > MOST_ALIKE:
            return I8
        magnitudes = abs(rows[:, :whole].astype(np.int16))
        greatest = max(greatest, _sums(magnitudes, SUMMED_STEPS).max(initial=0))
    return SMALL_SUMS if greatest <= MOST_MAGNITUDES else SMALL_PAIRS
