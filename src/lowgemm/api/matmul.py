"""`matmul` itself. The native entry is tried first, so nothing here may cost time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy.typing as npt

from lowgemm.api.call import Call
from lowgemm.api.execute import multiply, with_progress
from lowgemm.api.run import Context
from lowgemm.cpu.runtime import entry
from lowgemm.model.problem import Array
from lowgemm.model.stages import Stage
from lowgemm.selection.registry import Choice, launches

_CONTEXT = Context(launches)

Function = TypeVar("Function", bound=Callable[..., Any])


def _quick_without_options(full: Function) -> Function:
    """Filling in eleven keyword defaults takes CPython half as long as a whole tiny product."""

    @functools.wraps(full)
    def matmul(a: Any, b: Any, **options: Any) -> Any:
        if options:
            return full(a, b, **options)
        result = entry.enter(
            launches, None, None, a, b, None, 0, 0, None, None, None, "raise", False, None
        )
        return multiply(Call(a, b), _CONTEXT) if result is None else result

    return cast(Function, matmul)


def into(
    out: Array,
    a: Array,
    b: Array,
    a_zero: int,
    b_zero: int,
    bias: npt.ArrayLike | None,
    output: Stage | None,
    accumulate: bool = False,
) -> None:
    """`matmul` without the cost of keywords, for the compatible interfaces."""
    done = entry.enter(
        launches,
        None,
        None,
        a,
        b,
        out,
        a_zero,
        b_zero,
        bias,
        output,
        None,
        "raise",
        accumulate,
        None,
    )
    if done is None:
        multiply(Call(a, b, out, a_zero, b_zero, bias, output, accumulate=accumulate), _CONTEXT)


@_quick_without_options
def matmul(
    a: npt.ArrayLike,
    b: npt.ArrayLike,
    *,
    a_zero: npt.ArrayLike = 0,
    b_zero: npt.ArrayLike = 0,
    bias: npt.ArrayLike | None = None,
    output: Stage | None = None,
    dtype: npt.DTypeLike | None = None,
    overflow: str = "raise",
    out: Any = None,
    accumulate: bool = False,
    kernel: Choice = None,
    progress: bool = False,
) -> Any:
    """Compute `output((a - a_zero) @ (b - b_zero) + bias)`. Integer results are exact.

    Args:
        a, b: Arrays or tensors, shaped as for `numpy.matmul`. `b` may come from `pack`.
        a_zero, b_zero: Whole numbers that broadcast against their operand and are constant along K.
        bias: Added to the sum; it broadcasts against the result.
        output: A stage, such as `Requantize` or `Dequantize`, fused into the kernel.
        dtype: The result's type. It defaults to int32 for 8-bit operands, int64 for wider
            integers, and the wider of two float types.
        overflow: "raise" for an `OverflowError` if an element does not fit, or "wrap".
        out: Where to write the result. It may overlap an input, and an error leaves it unchanged.
        accumulate: Add the result to `out`.
        kernel: Part of a kernel's name, a `Select`, or one of `kernels()`.
        progress: Show a progress bar.
    """
    if progress:
        call = Call(a, b, out, a_zero, b_zero, bias, output, dtype, overflow, accumulate, kernel)
        return with_progress(call, _CONTEXT)
    result = entry.enter(
        launches,
        None,
        None,
        a,
        b,
        out,
        a_zero,
        b_zero,
        bias,
        output,
        dtype,
        overflow,
        accumulate,
        kernel,
    )
    if result is None:
        call = Call(a, b, out, a_zero, b_zero, bias, output, dtype, overflow, accumulate, kernel)
        return multiply(call, _CONTEXT)
    return result
