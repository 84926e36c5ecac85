"""The arguments of one multiplication: converting them to arrays, and checking them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowgemm.api.operands import (
    FLOATS,
    Shape,
    batch_shape,
    check_operand,
    default_type,
    result_shape,
)
from lowgemm.api.packed import Packed
from lowgemm.model.labels import check_labels, has_labels
from lowgemm.model.numbers import as_array, as_dtype, integers, is_bfloat16, one_of
from lowgemm.model.problem import BFLOAT16, Array, DType
from lowgemm.model.stages import Blend, Dequantize, Stage, is_flat
from lowgemm.selection import registry

_INT64 = range(-(2**63), 2**63)


class Call(NamedTuple):
    """In the order that the native entry takes them."""

    a: Any
    b: Any
    out: Any = None
    a_zero: Any = 0
    b_zero: Any = 0
    bias: Any = None
    output: Any = None
    dtype: Any = None
    overflow: Any = "raise"
    accumulate: Any = False
    kernel: Any = None

    def converted(self) -> Call:
        """With tensors, lists and subclasses as plain arrays. Only their labels are checked."""
        self.check_labels()
        return self._replace(
            a=as_array("a", self.a),
            b=self.b if isinstance(self.b, Packed) else as_array("b", self.b),
            out=None if self.out is None else _as_destination(self.out, self.in_bfloat16),
            a_zero=_as_parameter("a_zero", self.a_zero),
            b_zero=_as_parameter("b_zero", self.b_zero),
            bias=_as_parameter("bias", self.bias),
        )

    def check_labels(self) -> None:
        if not any(map(has_labels, self[:6])):
            return
        a, b, _, a_zero, b_zero, bias = self[:6]
        check_labels("K", a=(a, -1), b=(b, 0))
        rows = -min(np.ndim(b), 2)  # the result's axis
        check_labels("the rows", a=(a, -2), a_zero=(a_zero, -2), bias=(bias, rows))
        if np.ndim(b) > 1:
            check_labels("the columns", b=(b, -1), b_zero=(b_zero, -1), bias=(bias, -1))

    def checked(self) -> Call:
        """A converted call with its parameters in canonical form, or else the error in it."""
        a, b = self.a, self.b
        check_operand("a", a)
        check_operand("b", b)
        shape, batch = self.shape, batch_shape(a.shape, b.shape)
        one_of("overflow", self.overflow, ("raise", "wrap"))
        registry.checked(self.kernel)
        if not isinstance(self.accumulate, int | np.bool_):
            raise TypeError(f"accumulate must be True or False, got {self.accumulate!r}")
        if self.output is not None:
            _check_stage(self, shape)
        if self.accumulate and (self.out is None or self.output is not None):
            raise ValueError("accumulate=True needs out= to add to, and takes no output stage")
        if self.out is not None and self.out.shape != shape:
            raise ValueError(f"out has shape {self.out.shape}, but the result has shape {shape}")
        self._check_result_type()
        if self.is_float:
            for name in ("a_zero", "b_zero"):
                if np.any(integers(name, getattr(self, name))):
                    raise TypeError(
                        f"floats take no zero points, but {name} is {getattr(self, name)!r}"
                    )
            return self._replace(a_zero=0, b_zero=0, bias=_bias(self.bias, shape, _float_bias))
        return self._replace(
            a_zero=_zero_point("a_zero", self.a_zero, (*batch, *a.shape[-2:]), -1),
            b_zero=_zero_point("b_zero", self.b_zero, (*batch, *b.shape[-2:]), -min(b.ndim, 2)),
            bias=_bias(self.bias, shape, _integer_bias),
        )

    @property
    def shape(self) -> Shape:
        return result_shape(self.a.shape, self.b.shape)

    @property
    def is_float(self) -> bool:
        return bool(self.a.dtype.kind == "f")

    @property
    def in_bfloat16(self) -> bool:
        return isinstance(self.output, Dequantize) and self.output.dtype == BFLOAT16

    @property
    def result_type(self) -> DType:
        return next(iter(self._stated_types().values()), default_type(self.a.dtype, self.b.dtype))

    def _stated_types(self) -> dict[str, DType]:
        blends_integers = isinstance(self.output, Blend) and not self.is_float
        stated = {
            "the output stage": np.int32
            if blends_integers
            else getattr(self.output, "dtype", None),
            "out": getattr(self.out, "dtype", None),
            "dtype": BFLOAT16 if is_bfloat16(self.dtype) and self.in_bfloat16 else self.dtype,
        }
        return {n: as_dtype(n, x).newbyteorder("=") for n, x in stated.items() if x is not None}

    def _check_result_type(self) -> None:
        stated = self._stated_types()
        if len(set(stated.values())) > 1:
            raise TypeError(
                "the result types disagree: " + ", ".join(f"{n} has {x}" for n, x in stated.items())
            )
        if self.is_float and self.result_type not in FLOATS:
            raise TypeError(
                f"{next(iter(stated))} has type {self.result_type}, "
                "but a product of floats is float32 or float16"
            )
        if self.result_type.kind not in "iu" and not self.is_float and self.output is None:
            raise TypeError(
                f"{next(iter(stated))} has type {self.result_type}, but a product of integers "
                "is an integer; for floats pass output=Dequantize(scale)"
            )


def _as_parameter(name: str, given: Any) -> Any:
    return as_array(name, given) if hasattr(given, "__dlpack__") else given


def _as_destination(out: Any, in_bfloat16: bool) -> Array:
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be an array or a tensor, got {type(out).__name__}")
    if hasattr(out, "is_neg") and out.is_neg():
        raise ValueError("out is a negated view, which cannot be written in place")
    if in_bfloat16 and is_bfloat16(out.dtype):
        out = out.view(sys.modules["torch"].uint16)
    array = np.asarray(out) if isinstance(out, np.ndarray) else as_array("out", out)
    if not array.flags.writeable:
        raise ValueError(f"out is read-only (shape {array.shape}, type {array.dtype})")
    return array


def _check_broadcast(name: str, shape: Shape, against: str, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        hint = "; for one value a row, use [:, None]" if shape == target[-2:-1] else ""
        raise ValueError(f"{name} of shape {shape} does not broadcast to {against}, {target}{hint}")


def _check_stage(call: Call, shape: Shape) -> None:
    stage = call.output
    if not isinstance(stage, Stage):
        raise TypeError(f"output must be a stage such as Requantize or Dequantize, got {stage!r}")
    if call.is_float and not isinstance(stage, Blend):
        raise TypeError(f"{type(stage).__name__} takes integer sums, but a has type {call.a.dtype}")
    if isinstance(stage, Blend) and stage.beta and call.out is None:
        raise ValueError(f"Blend with beta={stage.beta} needs out= to scale")
    if is_flat(stage.parameters.get("row_scale")) and call.b.ndim > 1:
        raise ValueError(
            "a row_scale with one axis would scale the columns; "
            "for one scale a row, pass row_scale[:, None]"
        )
    for name, values in stage.parameters.items():
        _check_broadcast(
            f"{type(stage).__name__}'s {name}", tuple(values.shape), "the result's shape", shape
        )


def _is_plain_integer(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and int(value) in _INT64


def _zero_point(name: str, given: Any, shape: Shape, depth_axis: int) -> Array | int:
    if _is_plain_integer(given):
        return int(given)
    zero = integers(name, given)
    if name == "a_zero" and zero.ndim == 1 and len(zero) > 1:
        raise ValueError(
            f"a_zero of shape {zero.shape} would broadcast along K; "
            "for one zero point a row, pass a_zero[:, None]"
        )
    _check_broadcast(name, zero.shape, f"{name[0]}'s shape", shape)
    if zero.ndim < -depth_axis or zero.shape[depth_axis] == 1:
        return zero
    if not zero.size:
        return 0
    first: Array = zero.take([0], depth_axis)
    if (zero != first).any():
        raise ValueError(
            f"{name} of shape {zero.shape} must be constant along K, its axis {depth_axis}"
        )
    return first


def _bias(given: Any, shape: Shape, convert: Callable[[Any], Array]) -> Array | int | None:
    if given is None or _is_plain_integer(given):
        return None if given is None else int(given)
    bias = convert(given)
    _check_broadcast("bias", bias.shape, "the result's shape", shape)
    return bias


def _integer_bias(given: Any) -> Array:
    dtype = getattr(given, "dtype", None)
    if isinstance(given, float) or (dtype is not None and dtype.kind == "f"):
        raise TypeError(
            f"bias has type {dtype or 'float'}, but it is added to an integer sum; "
            "pass a float bias to Dequantize(scale, bias=...)"
        )
    return integers("bias", given)


def _float_bias(given: Any) -> Array:
    bias = as_array("bias", given)
    if bias.dtype.kind not in "biuf":
        raise TypeError(f"bias must hold real numbers, got type {bias.dtype}")
    return bias.astype(np.float32) if bias.dtype.kind == "b" or bias.itemsize > 8 else bias
