"""Sums formed in a temporary: in slices of K, in Python's integers, or by users' own kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowgemm.api import overflow
from lowgemm.api.call import Call
from lowgemm.api.operands import batch_shape, result_shape
from lowgemm.api.run import Choice, Context, check_workspace, consider, low_bits, run
from lowgemm.cpu.kernels.method import CpuKernel
from lowgemm.model.numbers import Range
from lowgemm.model.problem import Array
from lowgemm.selection.rule import BUILT_IN

Product = Callable[[Array, Array], Array]

_INT64 = np.dtype(np.int64)


def true_sum(call: Call, choice: Choice, context: Context) -> Array:
    """With its bias and whatever it is added to: in int64 if that is safe, else in Python ints."""
    built_in = isinstance(choice.kernel, CpuKernel)
    product = _built_in_product if built_in else _own_product(choice, context)
    addends = [x for x in (call.bias, call.out if call.accumulate else None) if x is not None]
    if call.is_float:
        total = product(call.a, np.asarray(call.b))
        return np.asarray(sum((np.asarray(x, np.float32) for x in addends), total))

    ranges = choice.description.ranges or overflow.actual_ranges(call)
    if call.a.shape[-1] > overflow.safe_depth(ranges, _INT64):
        return _from_products(call, product, addends, np.dtype(object))
    if not built_in:
        return _from_products(call, product, addends, _INT64)
    out = call.out.astype(_INT64) if call.accumulate else None
    return np.asarray(
        _run_built_in(call._replace(out=out, output=None, dtype=_INT64, overflow="wrap"))
    )


def _from_products(call: Call, product: Product, addends: list[Any], dtype: np.dtype[Any]) -> Array:
    """(a - za) @ (b - zb) = a @ b - za * (1 @ b) - zb * (a @ 1) + za * zb * K."""

    def typed(values: Any) -> Array:
        array = np.asarray(values)
        return (array if dtype.hasobject else low_bits(array)).astype(dtype)

    a, b, a_zero, b_zero = call.a, np.asarray(call.b), typed(call.a_zero), typed(call.b_zero)
    # A zero point's K axis, of size 1, stands for the axis that the other operand keeps, if any.
    if b.ndim == 1 and a_zero.ndim:
        a_zero = a_zero[..., 0]
    if a.ndim == 1 and b_zero.ndim >= min(b.ndim, 2):
        b_zero = b_zero.squeeze(-min(b.ndim, 2))
    with np.errstate(over="ignore"):
        total = typed(_by_limbs(product, a, b)) + a_zero * b_zero * a.shape[-1]
        if np.any(a_zero):
            total = total - a_zero * typed(_by_limbs(_built_in_product, _ones_like(a), b))
        if np.any(b_zero):
            total = total - b_zero * typed(_by_limbs(_built_in_product, a, _ones_like(b)))
        return np.asarray(sum(map(typed, addends), total), dtype)


def _ones_like(operand: Array) -> Array:
    return np.broadcast_to(np.int8(1), operand.shape)


def _by_limbs(product: Product, a: Array, b: Array) -> Array:
    """Exact at any size: the wider operand is halved until each partial product fits int64."""
    a_bits, b_bits = (max(map(abs, Range.of_values(x))).bit_length() for x in (a, b))
    if a_bits + b_bits + a.shape[-1].bit_length() < 64 or max(a_bits, b_bits) <= 8:
        return product(a, b)
    splits_a = a_bits >= b_bits
    wider, shift = a if splits_a else b, max(a_bits, b_bits) // 2
    high, low = (
        _by_limbs(product, *((limb, b) if splits_a else (a, limb))).astype(object)
        for limb in (wider >> shift, wider & ((1 << shift) - 1))
    )
    return np.asarray((high << shift) + low, object)


def _run_built_in(call: Call) -> Any:
    return run(consider(call._replace(kernel=BUILT_IN)), Context({}))


def _built_in_product(a: Array, b: Array) -> Array:
    return np.asarray(_run_built_in(Call(a, b, dtype=_INT64, overflow="wrap")))


def _own_product(choice: Choice, context: Context) -> Product:
    """A user's kernel, one matrix at a time."""
    kernel, workspace = choice.kernel, context.workspace
    needed = kernel.workspace(choice.description.problem)
    check_workspace(workspace, needed)
    scratch = np.empty(needed, np.uint8) if workspace is None else workspace

    def product(a: Array, b: Array) -> Array:
        shape, batch = result_shape(a.shape, b.shape), batch_shape(a.shape, b.shape)
        matrices = (a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        lefts, rights = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices)
        size = (lefts.shape[-2], rights.shape[-1])
        result = np.empty((*batch, *size), np.float32 if a.dtype.kind == "f" else _INT64)
        for index in np.ndindex(batch):
            given = np.asarray(kernel.multiply(lefts[index], rights[index], scratch))
            if given.shape != size or (given.dtype.kind == "f") != (a.dtype.kind == "f"):
                raise TypeError(
                    f"kernel {kernel} returned {given.dtype} of shape {given.shape} "
                    f"for a product of {a.dtype} with shape {size}"
                )
            result[index] = given
        return result.reshape(shape)

    return product


def finish(call: Call, total: Array) -> Any:
    """Pass a finished sum through the call's stage, as the bias of a product with K = 0."""
    a_shape, b_shape, dtype = call.a.shape, call.b.shape, np.float32 if call.is_float else np.int8
    a = np.empty((*a_shape[:-1], 0), dtype)
    b = np.empty((*b_shape[:-2], 0, b_shape[-1]) if len(b_shape) > 1 else 0, dtype)
    options = {"output": call.output, "dtype": call.result_type, "overflow": "wrap"}
    return _run_built_in(Call(a, b, call.out, bias=total, **options))
