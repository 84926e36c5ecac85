"""Sums formed in a temporary: where no kernel can check them, and for users' own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowgemm.dispatch.planning import is_built_in, is_huge, low_bits
from lowgemm.model import overflow
from lowgemm.model.backend import Backend, Planned
from lowgemm.model.call import Call
from lowgemm.model.formats import I8, I64, Array, DType, Format
from lowgemm.model.geometry import Shape, batch_shape, result_shape
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.ranges import Range, Ranges
from lowgemm.selection.rule import BUILT_IN

Product = Callable[[Array, Array], Array]


def empty_operands(call: Call) -> Format:
    """The format of a product with no depth that treats its bias as this call treats its sums."""
    return call.sums if call.is_float or (call.output and call.sums == I64) else I8


def finishing(call: Call, sums: Any, empty: Callable[[Shape, Format], Any]) -> Call:
    """The product with no depth that takes finished sums through the call's stage and `out`."""
    a, b, format = call.a.shape, call.b.shape, empty_operands(call)
    shapes = (*a[:-1], 0), (*b[:-2], 0, b[-1]) if len(b) > 1 else (0,)
    left, right = (empty(shape, format) for shape in shapes)
    ending = call._replace(a=left, b=right, a_zero=0, b_zero=0, bias=sums)
    return ending._replace(dtype=call.result, kernel=BUILT_IN)


class TrueSums(NamedTuple):
    backend: Backend
    run: Callable[[Call], Any]
    planned: Planned
    workspace: Any

    def multiply(self, call: Call) -> Any:
        """Check the sums, and pass them through the stage as the bias of an empty product."""
        ranges = None if call.is_float else self._ranges(call)
        depth, fits = call.a.shape[-1], call.must_fit
        is_safe = ranges and fits and depth <= ranges.safe_depth(fits)
        if is_safe and is_built_in(self.planned.kernel):
            return self.run(call._replace(overflow="wrap"))
        total = self.form(call, ranges)
        if fits:
            overflow.check(self._range(total), call)
        ending = finishing(call, total, functools.partial(self.backend.empty, call.a))
        return self.run(ending._replace(overflow="wrap", accumulate=False))

    def _range(self, array: Any) -> Range:
        if isinstance(array, PackedMatrix):
            return array.values
        on_host = isinstance(array, int | np.ndarray | np.generic)
        return Range.of_values(array) if on_host else self.backend.range_of(array)

    def _ranges(self, call: Call) -> Ranges:
        """Operands that go in slices are too large to read once more, if that can be helped."""
        planned, known, depth = self.planned, self.planned.ranges, call.a.shape[-1]
        usual = is_built_in(planned.kernel) and not any(map(is_huge, call.arrays))
        if usual and known and known.safe_depth(I64) >= depth > self.backend.max_depth(planned):
            return known
        arrays = call._replace(out=call.out if call.accumulate else None).arrays
        return Ranges(*(self._range(0 if x is None else x) for x in arrays))

    def form(self, call: Call, ranges: Ranges | None = None) -> Any:
        """With the bias and what they are added to: in int64 if it is safe, else Python ints."""
        built_in = is_built_in(self.planned.kernel)
        fits_int64 = ranges and call.a.shape[-1] <= ranges.safe_depth(I64)
        if built_in and fits_int64:
            total = self.backend.empty(call.a, call.shape, I64)
            if call.accumulate:
                total[...] = call.out
            options = {"output": None, "dtype": I64, "overflow": "wrap", "kernel": BUILT_IN}
            return self.run(call._replace(**options, out=total if call.accumulate else None))
        if self.planned.problem.device != "cpu":
            raise OverflowError(
                'the sum may pass int64, which the GPU cannot check; pass overflow="wrap"'
            )
        call = call._replace(b=call.b.plain()) if isinstance(call.b, PackedMatrix) else call
        product = self._built_in_product if built_in else self._own_product
        addends = [x for x in (call.bias, call.out if call.accumulate else None) if x is not None]
        if call.is_float:
            return sum((np.asarray(x, call.sums.dtype) for x in addends), product(call.a, call.b))
        return self._from_products(call, product, addends, np.dtype("i8" if fits_int64 else object))

    def _from_products(
        self, call: Call, product: Product, addends: list[Any], dtype: DType
    ) -> Array:
        """(a - za) @ (b - zb) = a @ b - za * (1 @ b) - zb * (a @ 1) + za * zb * K."""

        def typed(values: Any) -> Array:
            array = np.asarray(values)
            return np.asarray(array if dtype.hasobject else low_bits(array)).astype(dtype)

        a, b = call.a, call.b
        a_zero, b_zero = typed(call.a_zero), typed(call.b_zero)
        a_ones, b_ones = (np.broadcast_to(np.int8(1), x.shape) for x in (a, b))
        # A zero point's K axis, of size 1, stands for the other operand's kept axis, if any.
        if b.ndim == 1 and a_zero.ndim:
            a_zero = a_zero[..., 0]
        if a.ndim == 1 and b_zero.ndim >= min(b.ndim, 2):
            b_zero = b_zero.squeeze(-min(b.ndim, 2))
        with np.errstate(over="ignore"):
            total = typed(_by_limbs(product, a, b)) + a_zero * b_zero * a.shape[-1]
            if np.any(a_zero):
                total = total - a_zero * typed(_by_limbs(self._built_in_product, a_ones, b))
            if np.any(b_zero):
                total = total - b_zero * typed(_by_limbs(self._built_in_product, a, b_ones))
            return np.asarray(sum(map(typed, addends), total), dtype)

    def _built_in_product(self, a: Array, b: Array) -> Array:
        return np.asarray(self.run(Call(a, b, dtype=I64, overflow="wrap", kernel=BUILT_IN)))

    def _own_product(self, a: Array, b: Array) -> Array:
        """A user's kernel, one matrix at a time."""
        kernel, scratch, is_float = self.planned.kernel, self.workspace, self.planned.call.is_float
        if scratch is None:
            scratch = np.empty(kernel.workspace(self.planned.problem), np.uint8)
        shape, batch = result_shape(a.shape, b.shape), batch_shape(a.shape, b.shape)
        matrices = (a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        lefts, rights = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices)
        size = (lefts.shape[-2], rights.shape[-1])
        result = np.empty((*batch, *size), self.planned.call.sums.dtype if is_float else np.int64)
        for index in np.ndindex(batch):
            given = np.asarray(kernel.multiply(lefts[index], rights[index], scratch))
            if given.shape != size or np.issubdtype(given.dtype, np.floating) != is_float:
                raise TypeError(
                    f"kernel {kernel} returned {given.dtype} of shape {given.shape} "
                    f"for a product of {a.dtype} with shape {size}"
                )
            result[index] = given
        return result.reshape(shape)


def _by_limbs(product: Product, a: Array, b: Array) -> Array:
    """Exact at any size: the wider operand is halved until each partial product fits int64."""
    a_bits, b_bits = (Range.of_values(x).magnitude.bit_length() for x in (a, b))
    if a_bits + b_bits + a.shape[-1].bit_length() < 64 or max(a_bits, b_bits) <= 8:
        return product(a, b)
    splits_a = a_bits >= b_bits
    wider, shift = a if splits_a else b, max(a_bits, b_bits) // 2
    high, low = (
        _by_limbs(product, *((limb, b) if splits_a else (a, limb))).astype(object)
        for limb in (wider >> shift, wider & ((1 << shift) - 1))
    )
    return np.asarray((high << shift) + low, object)
