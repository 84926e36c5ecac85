"""`matmul` itself. The native entry is tried first, so nothing here may cost time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy.typing as npt

from lowgemm.api.multiply import multiply, with_progress
from lowgemm.cpu.binding import entry
from lowgemm.dispatch.registry import Choice, launches
from lowgemm.model.call import Call, Context
from lowgemm.model.stages import Stage

CONTEXT = Context(launches)


def _quick_without_options[Function: Callable[..., Any]](full: Function) -> Function:
    """Filling in eleven keyword defaults takes CPython half as long as a whole tiny product."""

    @functools.wraps(full)
    def matmul(a: Any, b: Any, **options: Any) -> Any:
        if options:
            return full(a, b, **options)
        result = entry.enter(CONTEXT, a, b)
        return multiply(Call(a, b), CONTEXT) if result is None else result

    return cast(Function, matmul)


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
    call = (CONTEXT, a, b, out, a_zero, b_zero, bias, output, dtype, overflow, accumulate, kernel)
    if progress or (result := entry.enter(*call)) is None:
        return (with_progress if progress else multiply)(Call(*call[1:]), CONTEXT)
    return result
