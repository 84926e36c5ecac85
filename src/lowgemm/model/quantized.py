"""Integers with the scales and zero points that make them stand for real numbers."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from lowgemm.model import formats
from lowgemm.model.arguments import as_array, count, finite_floats, integers
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import BOOL, E2M1, Array
from lowgemm.model.ranges import Range
from lowgemm.model.stages import Frozen


class Quantized(Frozen):
    """Stands for `(values - zero) * scale`.

    `scale` and `zero` broadcast against `values`; with a `group`, they have one element for each
    that many along `group_axis`, and the last group may be short. Narrow values take a byte each.
    With `float4_e2m1fn` values, powers of two as scales and groups of 32, it is MXFP4.
    """

    __module__ = "lowgemm"
    _fields = ("values", "scale", "zero", "bits", "group", "group_axis")
    values: Array
    scale: Array
    zero: Array
    bits: int
    group: int | None
    group_axis: int

    @standard_floats()
    def __init__(
        self,
        values: npt.ArrayLike,
        scale: npt.ArrayLike,
        zero: npt.ArrayLike = 0,
        *,
        bits: int | None = None,
        group: int | None = None,
        group_axis: int = -1,
    ) -> None:
        array = as_array("values", values)
        format = formats.find(array.dtype)
        if format is None or format == BOOL or (format.is_float and format != E2M1):
            raise TypeError(f"values must be integers or {E2M1}, got type {array.dtype}")
        if bits not in (None, format.bits, *(() if format.is_float else (4, 2))):
            raise ValueError(f"bits must be {format.bits}, 4 or 2 for {format}, got {bits!r}")
        bits = bits or format.bits
        if format.is_sub_byte:
            array = array.astype(np.int8 if format.is_signed else np.uint8)
        span = Range.of_values(array if bits < format.bits else 0)
        if not code_range(bits, format.is_signed).holds(span):
            raise ValueError(f"values span {tuple(span)}, which is beyond {bits} bits")
        if group is not None and not (count("group", group) and array.ndim):
            raise ValueError(f"group must be positive, for values with an axis; got {group}")
        scales, zeros = float32_range("scale", scale).astype("f4"), np.array(integers("zero", zero))
        self._set(values=array, scale=scales, zero=zeros, bits=bits)
        self._set(group=group, group_axis=group_axis)
        shape = list(array.shape)
        if group:
            shape[group_axis] = -(-shape[group_axis] // group)
        for name, parameter in (("scale", scales), ("zero", zeros)):
            try:
                np.broadcast_to(parameter, shape)
            except ValueError:
                raise ValueError(
                    f"{name} of shape {parameter.shape} does not broadcast to {tuple(shape)}"
                ) from None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def spread(self, parameter: Array) -> Array:
        """`scale` or `zero`, in a shape that broadcasts against `values`."""
        parameter = np.array(parameter, ndmin=self.values.ndim, copy=None)
        if not self.group or parameter.shape[self.group_axis] == 1:
            return parameter
        return parameter.take(np.arange(self.shape[self.group_axis]) // self.group, self.group_axis)

    @standard_floats()
    def dequantize(self) -> Array:
        """The real numbers, in float32."""
        steps = np.subtract(self.values.astype(np.float32), self.spread(self.zero), dtype="f4")
        return np.asarray(steps * self.spread(self.scale))


def float32_range(name: str, values: npt.ArrayLike) -> Array:
    """Finite numbers that float32 can hold, copied only if they are not floats already."""
    array = finite_floats(name, values)
    for extreme in (array.min(initial=0), array.max(initial=0)) if array.itemsize > 4 else ():
        if abs(extreme) > np.finfo(np.float32).max:
            raise ValueError(f"{name} must fit float32, got {extreme}")
    return array


def code_range(bits: int, signed: bool) -> Range:
    return Range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else Range(0, 2**bits - 1)
