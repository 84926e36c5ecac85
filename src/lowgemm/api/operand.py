"""Operators for lowgemm's own kinds of operand, which NumPy would unpack and then wrap."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowgemm.api.matmul import matmul

_OTHER_PRODUCTS = ("dot", "vdot", "inner", "tensordot", "einsum", "vecdot", "multi_dot")
# What `a @= b` tells `numpy.matmul`, for a matrix and for a vector. Both mean the usual axes.
_IN_PLACE_AXES = (None, [(-2, -1)] * 3, [(-1,), (-2, -1), (-1,)])


class Operand:
    def __matmul__(self: Any, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self: Any, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`numpy.matmul`, which is what `@` and `@=` call, would wrap in the operands' type."""
        out = options.get("out", (None,))
        if any(isinstance(x, Operand) for x in out):
            raise TypeError(f"{type(self).__name__} is immutable, so it cannot be out")
        usual = options.keys() <= {"out", "dtype", "axes"} and options.get("axes") in _IN_PLACE_AXES
        if ufunc is np.matmul and usual:
            return matmul(*inputs, out=out[0], dtype=options.get("dtype"))
        if ufunc.signature:
            raise self._refusal(ufunc.__name__)
        plain = (np.asarray(x) if isinstance(x, Operand) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        matrices = function is np.dot and all(np.ndim(x) in (1, 2) for x in args)
        if function is np.linalg.matmul or (matrices and len(args) == 2):
            return matmul(*args, **options)
        if function.__name__ in _OTHER_PRODUCTS:
            raise self._refusal(function.__name__)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def _refusal(self, name: str) -> TypeError:
        return TypeError(
            f"numpy's {name} would unpack a {type(self).__name__} and wrap in its type; call "
            "lowgemm.matmul, or pass it through numpy.asarray if that is what you want"
        )
