"""`attention`: a graph of one step, for each kind of call."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from lowgemm.api.matmul import CONTEXT
from lowgemm.api.plan import BoundPlan
from lowgemm.cpu.attention.in_place import MOST_ROWS
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.binding import tensors
from lowgemm.dispatch import registry
from lowgemm.dispatch.registry import Choice
from lowgemm.graph.recipes import products
from lowgemm.graph.runner import Inputs, Runner, has_form
from lowgemm.graph.steps import Graph
from lowgemm.graph.views import View
from lowgemm.model import arguments, formats
from lowgemm.model.arguments import as_array, reals
from lowgemm.model.call import Call
from lowgemm.model.formats import BF16, BOOL, F16, F32, Array
from lowgemm.model.symbolic import maximum

MAX_WIDTH = 1 << 14
_MAX_AXES = 10
_TYPES = (F32, BF16, F16)


def attention(
    q: npt.ArrayLike,
    k: npt.ArrayLike,
    v: npt.ArrayLike,
    *,
    mask: npt.ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    bits: int | None = None,
    out: Any = None,
    kernel: Choice = None,
) -> Any:
    """`softmax(q @ k.mT * scale + mask) @ v`, without storing the scores.

    It has the shapes and the meaning of torch's `scaled_dot_product_attention`. A query that sees
    no key gives zeros.

    Args:
        q: Of shape (..., heads, queries, width), in float32, bfloat16 or float16.
        k, v: Of shape (..., heads, keys, width), in the same type. They may have fewer heads than
            `q`, each of which then serves a run of its heads. `v` may have another width.
        mask: Broadcasts against (..., heads, queries, keys). True lets a query see a key, and a
            float is added to the score.
        causal: Query i sees only the keys up to i.
        scale: By default, 1 / sqrt(width).
        bits: 8 runs both products in int8, except for four queries or fewer.
    """
    if (
        out is None
        and (result := _repeated(q, k, v, mask, causal, scale, bits, kernel)) is not None
    ):
        return result
    given = Call(q, k, out)
    with CPU.calling(given):
        call, context = CPU.adopt(Call(_array("q", q), _array("k", k), out), CONTEXT)
        torch = sys.modules.get("torch")
        for_torch = bool(torch) and any(isinstance(x, torch.Tensor) for x in (q, k, v))  # type: ignore[union-attr]
        arrays, shape = _checked(call.a, call.b, v, mask, causal, bits, kernel)
        factor = _scale(scale if scale is None else float(_one_number(scale)), arrays[0].shape[-1])
        to = call.out
        if to is not None and (to.shape, to.dtype) != (shape, call.a.dtype):
            raise ValueError(
                f"out must be {formats.of(call.a)} of shape {shape}, got {to.dtype} of {to.shape}"
            )
        is_direct = (
            to is not None
            and to.flags.c_contiguous
            and not any(np.may_share_memory(to, x) for x in arrays)
        )
        if 0 in (*shape, arrays[1].shape[-2]):
            result = np.zeros(shape, call.a.dtype)
        else:
            runner = _runner(_kind(arrays, bool(causal), bits, kernel), is_direct)
            made = runner.run([factor, *arrays, *[to] * is_direct], CONTEXT)
            assert made is not None
            result = to if is_direct else made[0]
        if to is not None and result is not to:
            to[...] = result
        return CPU.deliver(
            given, result if to is None else to, context._replace(for_torch=for_torch)
        )


def _repeated(
    q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, bits: Any, kernel: Choice
) -> Any:
    """The result, if a program has been made for such a call. It checks all that the kind omits."""
    arrays = (q, k, v) if mask is None else (q, k, v, mask)
    try:
        runner = _runner(_kind(arrays, causal, bits, kernel), False)
        made = runner.repeat((_scale(scale, q.shape[-1]), *arrays), CONTEXT)
    except (AttributeError, TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    if made is None or type(q) is type(k) is type(v) is np.ndarray:
        return made and made[0]
    return tensors.converter(formats.of(made[0]))(made[0])


def _kind(arrays: Any, causal: bool, bits: int | None, kernel: Choice) -> tuple[Any, ...]:
    """The fields of a `_Kind`, as a plain tuple: every call makes one, and that is quicker."""
    q, k, v, *mask = arrays
    ours, theirs, values = q.shape, k.shape, v.shape
    heads = max(theirs[-3] if len(theirs) > 2 else 1, values[-3] if len(values) > 2 else 1)
    return (
        q.dtype,
        len(ours),
        len(theirs),
        len(values),
        ours[-1],
        values[-1],
        ours[-3] // heads if len(ours) > 2 else 1,
        min(ours[-2], MOST_ROWS + 1),
        (mask and (mask[0].dtype, mask[0].ndim, mask[0].shape[-1:] == (1,))) or None,
        causal,
        bits,
        kernel,
    )


class _Kind(NamedTuple):
    dtype: Any
    q_axes: int
    k_axes: int
    v_axes: int
    width: int
    value_width: int
    group: int
    queries: int  # or one more than the few that have a method of their own
    mask: tuple[Any, int, bool] | None  # its type, its axes, and whether all keys have one value
    causal: bool
    bits: int | None
    kernel: Choice


@functools.lru_cache(maxsize=256)
def _runner(kind: tuple[Any, ...], has_out: bool) -> Runner:
    return Runner(functools.partial(_graph, _Kind(*kind), has_out), kind[-1])


@functools.lru_cache(maxsize=256)
def _scale(scale: float | None, width: int) -> Array:
    return np.array(
        1 / math.sqrt(max(width, 1)) if scale is None else _one_number(scale), np.float32
    )


def _one_number(scale: Any) -> Array:
    if (value := reals("scale", scale)).ndim or abs(value) > np.finfo(np.float32).max:
        raise ValueError(f"scale must be one number that fits float32, got {scale!r}")
    return value


def _graph(kind: _Kind, has_out: bool, inputs: Inputs) -> Graph:
    graph, format = Graph(len(inputs)), formats.of(kind)
    forms = [(F32, 0), *((format, x) for x in kind[1:4])]
    forms += [(formats.of(inputs[4]), kind.mask[1])] if kind.mask else []
    graph.checks += [has_form(number, *x) for number, x in enumerate(forms)]
    scale, q, k, v, *masks = (View.of_input(number, *x) for number, x in enumerate(forms))

    def known(x: View, axis: int, size: Any, contiguous: bool = False) -> View:
        axes = x.axes
        axes[axis] = size, format.itemsize if contiguous else x.strides[axis]
        graph.checks += zip(x.axes[axis], axes[axis][: 1 + (size != 1)], strict=False)
        return x.with_axes(axes)

    q, k, v = (
        known(x, -1, size, True)
        for x, size in ((q, kind.width), (k, kind.width), (v, kind.value_width))
    )
    q, v = known(q, -2, kind.queries) if kind.queries <= MOST_ROWS else q, known(v, -2, k.shape[-2])
    ndim = max(kind[1:4])
    shapes = [x.insert(0, ndim - x.ndim).shape[:-2] for x in (q, k, v)]
    batch = [functools.reduce(maximum, sizes) for sizes in zip(*shapes, strict=True)]
    wanted = [list(batch) for _ in shapes]
    if batch:
        heads = maximum(shapes[1][-1], shapes[2][-1])
        batch[-1] = wanted[0][-1] = heads * kind.group
        wanted[1][-1] = wanted[2][-1] = heads
        graph.checks.append((shapes[0][-1], batch[-1]))
    pairs = [
        pair for sizes in zip(shapes, wanted, strict=True) for pair in zip(*sizes, strict=True)
    ]
    if mask := masks[0] if masks else None:
        pairs += zip(mask.shape[::-1], (*batch, q.shape[-2], k.shape[-2])[::-1], strict=False)
        if mask.ndim and not kind.mask[2]:  # type: ignore[index]
            graph.checks += [
                (mask.shape[-1], k.shape[-2]),
                (mask.strides[-1], mask.format.itemsize),
            ]
            mask = mask.with_axes([*mask.axes[:-1], (k.shape[-2], mask.format.itemsize)])
    graph.checks += [((size - 1) * (size - whole), 0) for size, whole in pairs]

    out = View.new(format, (*batch, q.shape[-2], kind.value_width))
    if has_out:
        out = out._replace(buffer=View.of_input(len(inputs) - 1, format, 0).buffer)
    graph.results += [] if has_out else [out]
    graph.int8_from = 0 if kind.bits else None
    products.attention(graph, out, q, k, v, scale, mask, kind.group, kind.causal)
    return graph


def _array(name: str, given: Any) -> Array:
    array: Array = CPU.admitted(as_array(name, given))
    is_list_of_floats = isinstance(given, list | tuple) and array.dtype.kind == "f"
    return array.astype(np.float32) if is_list_of_floats else array


def _checked(
    q: Array, k: Array, v: Any, mask: Any, causal: Any, bits: Any, kernel: Any
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays as a program takes them, and the result's shape."""
    registry.checked(kernel)
    if bits is not None:
        arguments.width(bits, [8])
    if not isinstance(causal, int | np.bool_ | np.integer) or causal not in (False, True):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    named = {"q": q, "k": k, "v": (v := _array("v", v))}
    for name, x in named.items():
        if formats.find(x.dtype) not in _TYPES or x.dtype != q.dtype:
            raise TypeError(
                f"q, k and v must all be float32, bfloat16 or float16; "
                f"{name} is {formats.find(x.dtype) or x.dtype}"
            )
        if not 2 <= x.ndim <= _MAX_AXES or x.shape[-1] > MAX_WIDTH:
            raise ValueError(
                f"{name} must have 2 to {_MAX_AXES} axes, and a width of up to {MAX_WIDTH}; "
                f"got {x.shape}"
            )
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q of shape {q.shape} and k of shape {k.shape} must have one width")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"k of shape {k.shape} and v of shape {v.shape} must have as many keys")
    heads = [x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v)]
    if any(x != heads[0] and (not x or heads[0] % x) for x in heads):
        raise ValueError(
            f"the {heads[1]} heads of k and the {heads[2]} of v must divide the {heads[0]} of q"
        )
    try:
        outer = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except ValueError:
        raise ValueError(
            f"the batch axes of q {q.shape}, k {k.shape} and v {v.shape} do not broadcast together"
        ) from None
    rows = (*outer, *heads[: max(x.ndim for x in named.values()) > 2], q.shape[-2])
    if min(heads[1:]) > 1 and heads[1] != heads[2]:
        k, v = (x.repeat(math.lcm(*heads[1:]) // x.shape[-3], -3) for x in (k, v))
    if not q.shape[-1]:
        q, k = (np.zeros((*x.shape[:-1], 1), x.dtype) for x in (q, k))
    arrays = [q, k, v] if mask is None else [q, k, v, _checked_mask(mask, (*rows, k.shape[-2]))]
    return [x if x.strides[-1:] in ((), (x.itemsize,)) else x.copy() for x in arrays], (
        *rows,
        v.shape[-1],
    )


def _checked_mask(given: Any, scores: tuple[int, ...]) -> Array:
    mask = _array("mask", given)
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(x not in (1, y) for x, y in sizes):
        raise ValueError(
            f"mask of shape {mask.shape} does not broadcast against the scores, of shape {scores}"
        )
    if formats.find(mask.dtype) in (BOOL, *_TYPES):
        return mask
    if mask.dtype.kind != "f":
        raise TypeError(
            f"mask must hold bools or floats, got {mask.dtype}; for 0 and 1, pass mask != 0"
        )
    limit = np.finfo(np.float32).max
    return np.where(np.isinf(mask), mask, mask.clip(-limit, limit)).astype(np.float32)


def plan_attention(
    q: npt.ArrayLike, k: npt.ArrayLike, v: npt.ArrayLike, *, tune: bool = False, **options: Any
) -> BoundPlan:
    """As `plan`, for `attention(q, k, v, **options)`. The plan is called with `q`, `k` and `v`."""
    defaults = attention.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"plan_attention() got an unexpected keyword argument {min(unknown)!r}")
    mask, *rest = map((defaults | options).__getitem__, ("mask", "causal", "bits", "kernel"))
    arrays, _ = _checked(_array("q", q), _array("k", k), v, mask, *rest)
    planned = _runner(_kind(arrays, *rest), False).plan([_scale(None, 1), *arrays])
    return BoundPlan.of(attention, (q, k, v), options, *planned, tune)
