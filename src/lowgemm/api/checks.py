"""Checking the arguments of a multiplication, once a backend has adopted its arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowgemm.dispatch import registry
from lowgemm.model import devices, formats
from lowgemm.model.arguments import as_array, integers, one_of
from lowgemm.model.call import Call
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import BF16, F16, F32, FLOATS, INTEGERS, TINY_FLOATS, Array
from lowgemm.model.geometry import MAX_DIMENSIONS, Shape, Shaped, batch_shape
from lowgemm.model.labels import check_labels, has_labels
from lowgemm.model.stages import Blend, Requantize, Stage, is_flat

_INT64 = range(-(2**63), 2**63)


def check_all_labels(given: Call) -> None:
    if not any(map(has_labels, given.arrays)):
        return
    a, b, _, a_zero, b_zero, bias = given.arrays
    check_labels("K", a=(a, -1), b=(b, 0))
    check_labels("the rows", a=(a, -2), a_zero=(a_zero, -2), bias=(bias, -min(np.ndim(b), 2)))
    if np.ndim(b) > 1:
        check_labels("the columns", b=(b, -1), b_zero=(b_zero, -1), bias=(bias, -1))


def check_operand(name: str, operand: Any) -> None:
    if not formats.find(dtype := operand.dtype):
        mend = "if it holds whole numbers that fit 64 bits, convert it with .astype(np.int64)"
        if "float" in str(dtype) or "complex" in str(dtype):
            mend = "convert it with .astype(np.float32), or call numpy.matmul"
        raise TypeError(
            f"{name} has type {dtype}, but lowgemm multiplies bool, integers, "
            f"{_listed((*TINY_FLOATS, *FLOATS), 'and')}; {mend}"
        )
    if not 1 <= operand.ndim <= MAX_DIMENSIONS:
        raise ValueError(f"{name} must have 1 to {MAX_DIMENSIONS} dimensions, got {operand.ndim}")


def _listed(names: tuple[object, ...], last: str) -> str:
    return f"{', '.join(map(str, names[:-1]))} {last} {names[-1]}"


def checked(call: Call) -> Call:
    """The call with its parameters in canonical form, or else the error in it."""
    check_output(call.output)
    if call.source == STRIDED:
        check_operand("a", call.a)
        check_operand("b", call.b)
    else:
        call = call._replace(a=layer_input(call.a, depth=call.b.shape[0]))
    a, b, shape = call.a, call.b, call.shape
    one_of("overflow", call.overflow, ("raise", "wrap"))
    registry.checked(call.kernel)
    if not isinstance(call.accumulate, int | np.bool_):
        raise TypeError(f"accumulate must be True or False, got {call.accumulate!r}")
    if call.output:
        _check_stage(call, shape)
    if call.accumulate and (call.out is None or call.output):
        raise ValueError("accumulate=True needs out= to add to, and takes no output stage")
    if call.out is not None and call.out.shape != shape:
        raise ValueError(f"out has shape {tuple(call.out.shape)}, but the result has shape {shape}")
    _check_result(call)
    if call.is_float:
        for name, zero in (("a_zero", call.a_zero), ("b_zero", call.b_zero)):
            if not _is_opaque(zero) and np.any(integers(name, zero)):
                raise TypeError(
                    f"a product with floats takes no zero points, but {name} is {zero!r}"
                )
        return call._replace(a_zero=0, b_zero=0, bias=_bias(call.bias, shape, _float_bias))
    batch = batch_shape(a.shape, b.shape)
    return call._replace(
        a_zero=_zero_point("a_zero", call.a_zero, (*batch, *a.shape[-2:]), -1),
        b_zero=_zero_point("b_zero", call.b_zero, (*batch, *b.shape[-2:]), -min(b.ndim, 2)),
        bias=_bias(call.bias, shape, _integer_bias),
    )


def layer_floats(x: Any) -> Any:
    if formats.find(x.dtype) not in (F32, F16, BF16):
        if "float" not in str(x.dtype):
            raise TypeError(f"x must hold floats, got type {x.dtype}; for integers call matmul")
        if not isinstance(x, np.ndarray):
            raise TypeError(f"on a GPU, x must be float32, float16 or bfloat16, got {x.dtype}")
        with standard_floats():
            x = x.astype(np.float32)
    return x


def check_output(output: Any) -> None:
    if not isinstance(output, Stage | None):
        raise TypeError(f"output must be a stage such as Requantize or Dequantize, got {output!r}")


def layer_input(x: Any, depth: int) -> Any:
    x = layer_floats(x)
    if x.shape[-1:] != (depth,) or x.ndim > MAX_DIMENSIONS:
        raise ValueError(
            f"x must have shape (..., {depth}), in at most {MAX_DIMENSIONS} dimensions; "
            f"got {tuple(x.shape)}"
        )
    return x


def _check_result(call: Call) -> None:
    stated, result = call.stated_results(), call.result
    if call.source != STRIDED:
        stated = {"x": formats.of(call.a), **stated}
    if len(set(stated.values())) > 1:
        names = ", ".join(f"{name} has {x}" for name, x in stated.items())
        raise TypeError(f"the result types disagree: {names}")
    if call.source != STRIDED or (call.output and call.output.format):
        return
    if call.is_float and result not in FLOATS:
        cause = f"a product of floats is {_listed(FLOATS, 'or')}"
    elif not call.is_float and result not in INTEGERS[1:]:
        cause = "a product of integers is an integer; for floats pass output=Dequantize(scale)"
    else:
        return
    raise TypeError(f"{next(iter(stated))} has type {result}, but {cause}")


def _check_broadcast(name: str, shape: Shape, against: str, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        hint = "; for one value a row, use [:, None]" if shape == target[-2:-1] else ""
        raise ValueError(f"{name} of shape {shape} does not broadcast to {against}, {target}{hint}")


def _check_stage(call: Call, shape: Shape) -> None:
    stage = call.output
    if call.is_float and isinstance(stage, Requantize):
        raise TypeError("Requantize takes integer sums, but this is a product of floats")
    if isinstance(stage, Blend) and stage.beta and call.out is None:
        raise ValueError(f"Blend with beta={stage.beta} needs out= to scale")
    if is_flat(stage.parameters.get("row_scale")) and call.b.ndim > 1:
        raise ValueError(
            "a row_scale with one axis would scale the columns; "
            "for one scale a row, pass row_scale[:, None]"
        )
    for name, values in stage.parameters.items():
        what = f"{type(stage).__name__}'s {name}"
        _check_broadcast(what, tuple(values.shape), "the result's shape", shape)


def _is_opaque(array: Any) -> bool:
    """Whether its values cannot be read, or only by waiting for a GPU."""
    return isinstance(array, Shaped) or devices.on_gpu(array)


def _is_plain_integer(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and int(value) in _INT64


def _zero_point(name: str, given: Any, shape: Shape, depth_axis: int) -> Any:
    if _is_plain_integer(given):
        return int(given)
    zero: Any = given if _is_opaque(given) else integers(name, given)
    if _is_opaque(zero) and formats.find(zero.dtype) not in INTEGERS:
        raise ValueError(f"{name} must hold integers, got type {zero.dtype}")
    if name == "a_zero" and zero.ndim == 1 and zero.shape[0] > 1:
        raise ValueError(
            f"a_zero of shape {tuple(zero.shape)} would broadcast along K; "
            "for one zero point a row, pass a_zero[:, None]"
        )
    _check_broadcast(name, tuple(zero.shape), f"{name[0]}'s shape", shape)
    if zero.ndim < -depth_axis or zero.shape[depth_axis] == 1:
        return zero
    if _is_opaque(zero):
        if isinstance(zero, Shaped) or zero.stride(depth_axis):
            raise ValueError(
                f"a lazy or GPU {name} must have size 1 along K, got {tuple(zero.shape)}"
            )
        return zero.narrow(depth_axis, 0, 1)
    if not zero.size:
        return 0
    first: Array = zero.take([0], depth_axis)
    if (zero != first).any():
        raise ValueError(
            f"{name} of shape {zero.shape} must be constant along K, its axis {depth_axis}"
        )
    return first


def _bias(given: Any, shape: Shape, convert: Callable[[Any], Any]) -> Any:
    if given is None or _is_plain_integer(given):
        return None if given is None else int(given)
    bias = convert(given)
    _check_broadcast("bias", tuple(bias.shape), "the result's shape", shape)
    return bias


def _integer_bias(given: Any) -> Any:
    dtype = getattr(given, "dtype", None)
    if isinstance(given, float) or "float" in str(dtype):
        raise TypeError(
            f"bias has type {dtype or 'float'}, but it is added to an integer sum; "
            "pass a float bias to Dequantize(scale, bias=...)"
        )
    return given if _is_opaque(given) else integers("bias", given)


def _float_bias(given: Any) -> Any:
    bias = given if _is_opaque(given) else as_array("bias", given)
    if formats.find(bias.dtype):
        return bias
    if not np.issubdtype(bias.dtype, np.floating):
        raise TypeError(f"bias must hold real numbers, got type {bias.dtype}")
    return bias.astype(np.float32)
