"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.checks import check_operand
from lowgemm.api.matmul import matmul
from lowgemm.dispatch import backends
from lowgemm.model import devices, formats
from lowgemm.model.arguments import as_array
from lowgemm.model.formats import Array, DType
from lowgemm.model.packed import PackedMatrix, Prepared
from lowgemm.model.stages import Frozen

_OTHER_PRODUCTS = ("dot", "vdot", "inner", "tensordot", "einsum", "vecdot", "multi_dot")
# What `a @= b` tells `numpy.matmul`, for a matrix and for a vector. Both mean the usual axes.
_IN_PLACE_AXES = (None, [(-2, -1)] * 3, [(-1,), (-2, -1), (-1,)])


class Packed(Prepared, Frozen):
    """An immutable snapshot of a matrix, or a batch of them, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    shape: tuple[int, ...]
    dtype: DType
    axes: Any = None  # the labels that a pandas operand had

    def __init__(self, values: npt.ArrayLike) -> None:
        if hasattr(self, "held"):
            raise AttributeError("Packed is immutable")
        b: Any = values if devices.on_gpu(values) else as_array("b", values)
        check_operand("b", b)
        held = backends.of(b).pack(b)
        self._set(held=held, _native=getattr(held, "_native", held), is_cuda=devices.on_gpu(held))
        self._set(shape=held.shape, dtype=held.dtype, axes=getattr(values, "axes", None))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return int(self.held.nbytes)

    def _plain(self) -> Any:
        return self.held.plain() if isinstance(self.held, PackedMatrix) else self.held.copy()

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Packed cannot be read without a copy")
        return np.asarray(devices.to_host(self._plain()), dtype)

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`numpy.matmul`, which is what `@` and `@=` call, would wrap in the operands' type."""
        out = options.get("out", (None,))
        if any(isinstance(x, Packed) for x in out):
            raise TypeError("a Packed is immutable, so it cannot be out")
        usual = options.keys() <= {"out", "dtype", "axes"} and options.get("axes") in _IN_PLACE_AXES
        if ufunc is np.matmul and usual:
            return matmul(*inputs, out=out[0], dtype=options.get("dtype"))
        if ufunc.signature:
            raise _refusal(ufunc.__name__)
        plain = (np.asarray(x) if isinstance(x, Packed) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        matrices = function is np.dot and all(np.ndim(x) in (1, 2) for x in args)
        if function is np.linalg.matmul or (matrices and len(args) == 2):
            return matmul(*args, **options)
        if function.__name__ in _OTHER_PRODUCTS:
            raise _refusal(function.__name__)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self._plain()}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={formats.of(self)})"


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"numpy's {name} would unpack a Packed and wrap in its type; call lowgemm.matmul, "
        "or pass numpy.asarray(packed) if that is what you want"
    )


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. It is a snapshot."""
    return b if isinstance(b, Packed) else Packed(b)
