"""A convolution that no single launch can run: its sums need checking, or its padding a wider type.

A band of windows at a time is copied out and multiplied as a plain matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from lowgemm.model.call import Call
from lowgemm.model.formats import I32
from lowgemm.model.packed import PackedMatrix

_BAND = 1 << 19  # elements


def multiply(call: Call, run: Callable[[Call], Any]) -> Any:
    """Into a new array, so that an error leaves `out` as it was."""
    windows, shape = call.a, call.shape
    b = call.b.plain() if isinstance(call.b, PackedMatrix) else call.b
    result = np.empty(shape, call.result.dtype) if call.out is None else call.out.copy()
    groups, pixels = windows.sizes.groups, max(_BAND // max(windows.shape[3], 1), 1)
    height, filters = max(pixels // max(shape[2], 1), 1), shape[3] // groups
    starts = (range(0, size, step) for size, step in zip(shape, (1, height, pixels), strict=False))
    for number, y, x, group in itertools.product(*starts, range(groups)):
        rows, columns = slice(y, y + height), slice(x, x + pixels)
        place = (number, rows, columns, slice(group * filters, (group + 1) * filters))

        def part(array: Any, place: Any = place) -> Any:
            is_number = array is None or not np.ndim(array)
            return array if is_number else np.broadcast_to(array, shape)[place]

        zero = int(np.broadcast_to(call.a_zero, (shape[0], 1, 1, 1))[number].item())
        a, b_zero = windows.copy(number, rows, columns, group, zero), call.b_zero
        b_zero = np.broadcast_to(b_zero, (1, shape[3]))[0, place[3]] if np.ndim(b_zero) else b_zero
        stage = call.output and call.output.with_parameters(part)
        band = Call(a, b[:, place[3]], result[place], zero, b_zero, part(call.bias), stage)
        band = band._replace(overflow=call.overflow)
        # The padding may have widened A, but not what a stage takes.
        if stage and call.sums != band.sums:
            sums = run(band._replace(out=None, output=None, dtype=I32))
            band = band._replace(a=np.int8(a[..., :0]), b=b[:0, place[3]], bias=sums)
        run(band)
    return result
