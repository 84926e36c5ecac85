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

from lowgemm.api import wide
from lowgemm.api.call import Call
from lowgemm.api.execute import dispatch
from lowgemm.api.operands import batch_shape
from lowgemm.api.run import Context, consider
from lowgemm.model.numbers import Range, as_array
from lowgemm.model.problem import Array
from lowgemm.model.stages import Frozen

# Dask already runs a task on each core that it has.
_ONE_THREAD = Context({}, max_threads=1)
_INT64 = Range.of_type(np.dtype(np.int64))


def matmul(a: Any, b: Any, **options: Any) -> Any:
    """`lowgemm.matmul`, lazily, with any chunking. It takes no `out` or `accumulate`.

    Partial sums over K are exact. Bias, overflow check and stage apply once, at the end.
    """
    if unknown := options.keys() - (set(Call._fields) - {"out", "accumulate"}):
        raise TypeError(
            f"lowgemm.dask.matmul() takes no {min(unknown)!r}; to store its result, call .store()"
        )
    Call(a, b, **options).check_labels()
    a, b = (
        x if isinstance(x, da.Array) else da.from_array(as_array(n, x))
        for n, x in (("a", a), ("b", b))
    )
    given = Call(a, b, **options)
    call = Call(*map(_stand_in, given)).converted().checked()
    lazy = {
        name: x
        for name in ("a_zero", "b_zero", "bias")
        if isinstance(x := getattr(given, name), da.Array)
    }
    a_zero, b_zero, bias = (
        lazy.get(name, getattr(call, name)) for name in ("a_zero", "b_zero", "bias")
    )

    # Every array gets all axes of the result, and K: (*batch, M, K, N).
    batch = batch_shape(a.shape, b.shape)
    axes = tuple(range(len(batch) + 3))
    rows, columns = (*axes[:-1],), (*axes[:-3], *axes[-2:])
    a_zero, b_zero = (
        da.asarray(np.asarray(x) if isinstance(x, int) else x) for x in (a_zero, b_zero)
    )
    if a.ndim == 1 and a_zero.ndim:
        a_zero = a_zero[..., None, :]
    if b.ndim == 1:
        b, b_zero = b[:, None], b_zero[..., None]
    a, b = (da.broadcast_to(x, (*batch, *(1, *x.shape)[-2:])) for x in (a, b))
    a_zero, b_zero = (x[(None,) * (len(rows) - x.ndim)] for x in (a_zero, b_zero))
    if a_zero.shape[-1] > 1 or b_zero.shape[-2] > 1:
        raise ValueError(
            f"a lazy zero point must have size 1 along K, got {a_zero.shape} and {b_zero.shape}"
        )

    dtype = np.float32 if call.is_float else np.int64
    # Dask warns when an operation has many more blocks than its inputs, as every product does.
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        partials = da.blockwise(
            functools.partial(
                _partial,
                options=call._replace(a=None, b=None, a_zero=0, b_zero=0, bias=None, output=None),
            ),
            *(axes, a, rows, b, columns, a_zero, rows, b_zero, columns),
            adjust_chunks={axes[-2]: 1},
            meta=np.empty((0,) * len(axes), dtype),
        )
    total = da.reduction(
        partials,
        _keep,
        _add,
        axis=-2,
        dtype=dtype,
        concatenate=False,
        meta=np.empty((0,) * len(rows), dtype),
    )
    total = total[
        (..., slice(None) if call.a.ndim > 1 else 0, slice(None) if call.b.ndim > 1 else 0)
    ]
    addend = (
        None
        if bias is None
        else da.broadcast_to(da.asarray(bias), total.shape).rechunk(total.chunks)
    )
    ending = call._replace(
        a=None, b=None, bias=None, a_zero=0, b_zero=0, dtype=call.result_type, kernel=None
    )
    finish = functools.partial(_finish, options=ending)
    return da.map_blocks(
        finish,
        total,
        addend,
        dtype=call.result_type,
        meta=np.empty((0,) * total.ndim, call.result_type),
    )


def _stand_in(given: Any) -> Any:
    if not isinstance(given, da.Array):
        return given
    if np.isnan(given.shape).any():
        raise ValueError(
            f"an array's shape is {given.shape}; call its .compute_chunk_sizes() first"
        )
    return np.broadcast_to(np.zeros((), given.dtype.newbyteorder("=")), given.shape)


def _partial(a: Array, b: Array, a_zero: Array, b_zero: Array, options: Call) -> Array:
    """Exact: in int64, or else in Python ints."""
    call = (
        options._replace(a=a, b=b, a_zero=a_zero, b_zero=b_zero, dtype=None).converted().checked()
    )
    if call.is_float:
        total = dispatch(call._replace(dtype=np.float32), _ONE_THREAD)
    else:
        try:
            total = dispatch(call._replace(dtype=np.int64), _ONE_THREAD)
        except OverflowError:
            total = wide.true_sum(call, consider(call), _ONE_THREAD)
    return np.expand_dims(total, -2)


def _keep(block: Array, **_: Any) -> Array:
    return block


def _plus(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return np.asarray(x + y.astype(x.dtype))
    fits = all(
        map(_INT64.holds, (ranges := (Range.of_values(x), Range.of_values(y))))
    ) and _INT64.holds(ranges[0].plus(ranges[1]))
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
    return value[
        tuple(
            x if size > 1 else slice(None)
            for x, size in zip(place[-value.ndim :], value.shape, strict=True)
        )
    ]


def _finish(total: Array, addend: Array | None, options: Call, block_info: Any = None) -> Array:
    total = np.asarray(total) if addend is None else _plus(np.asarray(total), np.asarray(addend))
    place = tuple(slice(*bounds) for bounds in block_info[0]["array-location"])
    empty = np.empty(
        (*np.atleast_2d(total).shape[:-1], 0), np.float32 if total.dtype.kind == "f" else np.int8
    )
    b = np.empty((0, np.atleast_2d(total).shape[-1]), empty.dtype)
    call = options._replace(a=empty, b=b, bias=total, output=_part(options.output, place))
    return np.asarray(dispatch(call, _ONE_THREAD)).reshape(total.shape)
