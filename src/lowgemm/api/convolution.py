"""`conv2d`: a product whose rows are the windows of an image."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import checks
from lowgemm.api.copying import channels_last
from lowgemm.api.filters import Filters, as_columns
from lowgemm.api.matmul import CONTEXT
from lowgemm.api.plan import BoundPlan
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.binding import entry, shaping
from lowgemm.dispatch import planning, routes
from lowgemm.dispatch.registry import Choice
from lowgemm.model.arguments import as_array, integers
from lowgemm.model.call import Call, Context
from lowgemm.model.stages import Stage
from lowgemm.model.windows import Convolution, Windows

_MAX_CONTEXTS = 4096
_contexts: dict[Any, Context] = {}  # by the shapes and steps that a call was given


def conv2d(
    x: npt.ArrayLike,
    w: npt.ArrayLike,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero: npt.ArrayLike = 0,
    w_zero: npt.ArrayLike = 0,
    bias: npt.ArrayLike | None = None,
    output: Stage | None = None,
    dtype: npt.DTypeLike | None = None,
    overflow: str = "raise",
    out: Any = None,
    kernel: Choice = None,
) -> Any:
    """Slide each filter over each image. The result has the shape (N, H', W', filters).

    Types, `bias`, `output`, `dtype`, `overflow`, `out` and `kernel` are as in `matmul`, with a
    filter as a column. Integer results are exact.

    Args:
        x: Of shape (N, H, W, C). For torch's layout, pass `x.permute(0, 2, 3, 1)`.
        w: Of shape (filters, KH, KW, C / groups), or from `pack_filters`.
        stride, dilation: A number, or a pair for down and across.
        padding: A number, a pair, `((top, bottom), (left, right))`, "valid", or TensorFlow's
            "same". It holds `x_zero`, and so adds nothing.
        groups: Cuts the channels and the filters into that many parts, which go together in order.
        x_zero: One whole number, or one for each image, of shape (N, 1, 1, 1).
        w_zero: One whole number, or one for each filter.
    """
    rest = (out, x_zero, w_zero, bias, output, dtype, overflow, False, kernel)
    return convolve(CONTEXT, x, w, (stride, padding, dilation, groups), rest)


def convolve(base: Context, x: Any, w: Any, steps: tuple[Any, ...], rest: tuple[Any, ...]) -> Any:
    """On the threads of a context. `rest` has the fields of a `Call` from `out` on."""
    is_packed = type(w) is Filters
    key: Any
    try:
        key = (x.shape, w.shape, steps, is_packed and w.groups, base.max_threads, base.team)
        context = _contexts.get(key)
    except (AttributeError, TypeError):  # lists
        key = context = None
    if context is not None:
        result = entry.enter(context, x, w if is_packed else as_columns(w), *rest)
        if result is not None:
            return result

    given = Call(x, w, *rest)
    with CPU.calling(given):
        call, sizes, adopted = _adopted(given, steps, base)
        context = base if sizes.is_plain_product else shaping.for_windows(sizes, base)
        if key is not None:
            if len(_contexts) >= _MAX_CONTEXTS:
                _contexts.clear()
            _contexts[key] = context
        if isinstance(call.a, Windows) and call.a.image.strides[3] != call.a.image.itemsize:
            call = call._replace(a=Windows(channels_last(call.a.image, base), sizes))
        context = context._replace(for_torch=adopted.for_torch)
        if (result := CPU.repeat(call, context)) is None:
            result = routes.run(CPU, checks.checked(call), context)
        return CPU.deliver(given, result, context)


def _adopted(
    given: Call, steps: tuple[Any, ...], base: Context
) -> tuple[Call, Convolution, Context]:
    """As a product of host arrays."""
    x, w, (stride, padding, dilation, groups) = as_array("x", given.a), given.b, steps
    if isinstance(w, Filters):
        if groups not in (1, w.groups):
            raise ValueError(f"groups={groups!r} disagrees with that of w, {w!r}")
        groups = w.groups
    else:
        w = as_array("w", w)
    sizes = Convolution.of(x.shape, w.shape, stride, padding, dilation, groups)
    checks.check_output(given.output)
    checks.check_operand("x", x)
    if not isinstance(w, Filters):
        checks.check_operand("w", w)

    context = CPU.adopt(given._replace(out=None, a_zero=0, b_zero=0, bias=None), base)[1]
    zeros = {
        "a_zero": _zero_point("x_zero", given.a_zero, (len(x), 1, 1, 1)),
        "b_zero": _zero_point("w_zero", given.b_zero, (w.shape[0], 1, 1, 1), (w.shape[0],)),
    }
    columns = w if isinstance(w, Filters) else as_columns(w)
    call, _ = CPU.adopt(given._replace(a=x, b=columns, **zeros), base)
    if call.is_float and any(map(np.any, zeros.values())):
        raise TypeError("a convolution with floats takes no x_zero or w_zero")
    if not sizes.is_plain_product:
        call = call._replace(a=Windows(call.a, sizes))
    return call, sizes, context


def _zero_point(name: str, given: Any, *shapes: tuple[int, ...]) -> Any:
    """A number, or an array of the last of the shapes that it may have."""
    if type(given) is int:
        return given
    zero = integers(name, given)
    if zero.size == 1:
        return int(zero.item())
    if zero.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must be one number or have shape {allowed}, got {zero.shape}")
    is_signed = zero.dtype.kind == "i" or zero.itemsize < 8
    return (zero.astype(np.int64) if is_signed else zero.astype(object)).reshape(shapes[-1])


def plan_conv2d(
    x: npt.ArrayLike, w: npt.ArrayLike, *, tune: bool = False, **options: Any
) -> BoundPlan:
    """As `plan`, for `conv2d(x, w, **options)`. The plan is called with `x` and `w`."""
    defaults = conv2d.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"plan_conv2d() got an unexpected keyword argument {min(unknown)!r}")
    named = defaults | options
    steps = tuple(map(named.pop, ("stride", "padding", "dilation", "groups")))
    given = Call(x, w, a_zero=named.pop("x_zero"), b_zero=named.pop("w_zero"), **named)
    planned, candidates = planning.plan(CPU, checks.checked(_adopted(given, steps, CONTEXT)[0]))
    return BoundPlan.of(conv2d, (x, w), options, planned.problem, candidates, tune)
