"""`matmul` on Dask arrays, for work beyond one machine. Needs the extra `[dask]`."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

try:
    import dask.array as da
except ImportError as error:
    raise ModuleNotFoundError("lowgemm.dask needs Dask: install lowgemm's extra [dask]") from error

from lowgemm.api import adapters
from lowgemm.api.checks import check_all_labels
from lowgemm.model.arguments import as_array
from lowgemm.model.call import Call, Context
from lowgemm.model.formats import I64, Array
from lowgemm.model.geometry import Shaped, Slot, batch_shape
from lowgemm.model.ranges import Range
from lowgemm.model.stages import Frozen

# Dask already runs a task on each core that it has.
_ONE_THREAD = Context({}, max_threads=1)


def matmul(a: Any, b: Any, **options: Any) -> Any:
    """`lowgemm.matmul`, lazily, with any chunking. It takes no `out` or `accumulate`.

    Partial sums over K are exact. Bias, overflow check and stage apply once, at the end.
    """
    if unknown := options.keys() - (set(Call._fields) - {"out", "accumulate"}):
        raise TypeError(
            f"lowgemm.dask.matmul() takes no {min(unknown)!r}; to store its result, call .store()"
        )
    check_all_labels(Call(a, b, **options))
    a, b = _lazy("a", a), _lazy("b", b)
    given = Call(a, b, **options)
    call = adapters.checked(Call(*map(_stand_in, given)))
    # A lazy one was checked by its stand-in.
    pairs = ((given[slot], call[slot]) for slot in (Slot.A_ZERO, Slot.B_ZERO, Slot.BIAS))
    a_zero, b_zero, bias = (x if isinstance(x, da.Array) else checked for x, checked in pairs)

    # Every array gets all axes of the result, and K: (*batch, M, K, N).
    batch = batch_shape(a.shape, b.shape)
    axes = tuple(range(len(batch) + 3))
    rows, columns = (*axes[:-1],), (*axes[:-3], *axes[-2:])
    a_zero, b_zero = _lazy("a_zero", a_zero), _lazy("b_zero", b_zero)
    if a.ndim == 1 and a_zero.ndim:
        a_zero = a_zero[..., None, :]
    if b.ndim == 1:
        b, b_zero = b[:, None], b_zero[..., None]
    a, b = (da.broadcast_to(x, (*batch, *(1, *x.shape)[-2:])) for x in (a, b))
    a_zero, b_zero = (x[(None,) * (len(rows) - x.ndim)] for x in (a_zero, b_zero))

    dtype = call.sums.dtype if call.is_float else np.int64
    # Dask warns when an operation has many more blocks than its inputs, as every product does.
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        partials = da.blockwise(
            functools.partial(_partial, options=Call(None, None, dtype=dtype, kernel=call.kernel)),
            axes,
            a,
            rows,
            b,
            columns,
            a_zero,
            rows,
            b_zero,
            columns,
            adjust_chunks={axes[-2]: 1},
            meta=np.empty((0,) * len(axes), dtype),
        )
    meta = np.empty((0,) * len(rows), dtype)
    total = da.reduction(partials, _keep, _add, axis=-2, dtype=dtype, concatenate=False, meta=meta)
    total = total[(..., *(slice(None) if x.ndim > 1 else 0 for x in (call.a, call.b)))]
    if bias is not None:
        bias = da.broadcast_to(da.asarray(bias), total.shape).rechunk(total.chunks)
    ending = Call(None, None, output=call.output, dtype=call.result.dtype, overflow=call.overflow)
    meta = np.empty((0,) * total.ndim, ending.dtype)
    finish = functools.partial(_finish, options=ending, dtype=adapters.empty_operands(call).dtype)
    return da.map_blocks(finish, total, bias, meta=meta)


def _lazy(name: str, given: Any) -> Any:
    return given if isinstance(given, da.Array) else da.from_array(as_array(name, given))


def _stand_in(given: Any) -> Any:
    if not isinstance(given, da.Array):
        return given
    if np.isnan(given.shape).any():
        raise ValueError(
            f"an array's shape is {given.shape}; call its .compute_chunk_sizes() first"
        )
    return Shaped(given.shape, given.dtype, (0,) * given.ndim)


def _partial(a: Array, b: Array, a_zero: Array, b_zero: Array, options: Call) -> Array:
    """Exact: in int64, or else in Python ints."""
    call = options._replace(a=a, b=b, a_zero=a_zero, b_zero=b_zero)
    try:
        total = adapters.run(_ONE_THREAD, *call)
    except OverflowError:
        total = adapters.python_integers(adapters.checked(call), _ONE_THREAD)
    return np.expand_dims(total, -2)


def _keep(block: Array, **_: Any) -> Array:
    return block


def _plus(x: Array, y: Array) -> Array:
    if np.issubdtype(x.dtype, np.floating):
        return np.asarray(x + y.astype(x.dtype))
    x_range, y_range = Range.of_values(x), Range.of_values(y)
    fits = all(each.fits(I64) for each in (x_range, y_range, x_range.plus(y_range)))
    dtype = np.int64 if fits else object
    return np.asarray(x.astype(dtype, copy=False) + y.astype(dtype, copy=False), dtype)


def _add(blocks: list[Array] | Array, keepdims: bool, **_: Any) -> Array:
    total = functools.reduce(_plus, blocks) if isinstance(blocks, list) else blocks
    return total if keepdims else total[..., 0, :]


def _part(value: Any, place: tuple[slice, ...]) -> Any:
    """A stage, or one of its parameters, for one block of the result."""
    if isinstance(value, Frozen):
        state = value.__getstate__()
        return type(value)(**{name: _part(x, place) for name, x in state.items()})
    if not isinstance(value, np.ndarray) or not value.ndim:
        return value
    axes = zip(place[-value.ndim :], value.shape, strict=True)
    return value[tuple(x if size > 1 else slice(None) for x, size in axes)]


def _finish(
    total: Array, addend: Array | None, options: Call, dtype: Any, block_info: Any = None
) -> Array:
    total = np.asarray(total) if addend is None else _plus(np.asarray(total), np.asarray(addend))
    place = tuple(slice(*bounds) for bounds in block_info[0]["array-location"])
    *rows, columns = np.atleast_2d(total).shape
    a, b = np.empty((*rows, 0), dtype), np.empty((0, columns), dtype)
    call = options._replace(a=a, b=b, bias=total, output=_part(options.output, place))
    return np.asarray(adapters.run(_ONE_THREAD, *call)).reshape(total.shape)
