"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.operands import check_operand
from lowgemm.cpu import isa
from lowgemm.cpu.isa import wide
from lowgemm.cpu.kernels.scan import range_of_width, width_of_range
from lowgemm.cpu.prepacked import Panels
from lowgemm.model import devices, forking
from lowgemm.model.numbers import Range, as_array, factor_type
from lowgemm.model.problem import Array, DType, PackedOperand
from lowgemm.model.stages import Frozen

_FEW_COLUMNS = 8  # panels of these would be mostly padding, so kernels read a plain copy

_OTHER_PRODUCTS = ("dot", "vdot", "inner", "tensordot", "einsum", "vecdot", "multi_dot")
# What `a @= b` tells `numpy.matmul`, for a matrix and for a vector. Both mean the usual axes.
_IN_PLACE_AXES = (None, [(-2, -1)] * 3, [(-1,), (-2, -1), (-1,)])


class Packed(PackedOperand, Frozen):
    """An immutable snapshot of a matrix, or a batch of them, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    shape: tuple[int, ...]
    dtype: DType
    _range: Range  # of integers
    _storage: Panels | None = None  # without it, `_panels` holds the plain values
    _lines: Any = None  # in place of those two, on a GPU
    is_cuda = False
    axes: Any = None  # the labels that a pandas operand had

    def __init__(self, values: npt.ArrayLike) -> None:
        if hasattr(self, "_panels"):
            raise AttributeError("Packed is immutable")
        if devices.on_gpu(values):
            with forking.lock:
                from lowgemm.api import gpu

            stand_in, lines = gpu.pack(values)
            object.__setattr__(self, "_panels", None)  # so that the native entry declines it
            self._set(_lines=lines, is_cuda=True, shape=stand_in.shape, dtype=stand_in.dtype)
            return
        b = as_array("b", values)
        check_operand("b", b)
        kept, witness = b.dtype, 0
        if b.dtype.kind != "f":
            self._set(_range=Range.of_values(b))
            widest = range_of_width(width_of_range(self._range))
            kept, witness = factor_type(b.dtype, widest), widest.low or widest.high
        self._set(shape=b.shape, dtype=b.dtype, axes=getattr(values, "axes", None))
        matrices = b if b.ndim > 1 else b[:, None]
        if b.size and (matrices.shape[-1] <= _FEW_COLUMNS or matrices.shape[-2] > wide.DEEPEST):
            facade = matrices.mT.copy().mT
        else:
            self._set(_storage=(storage := Panels.of(*isa.packer(kept), matrices, kept)))
            facade = storage.facade(b.dtype, witness)
        object.__setattr__(self, "_panels", facade if b.ndim > 1 else facade[:, 0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        if self._lines:
            return int(self._lines.nbytes)
        return (self._storage.storage if self._storage else self._panels).nbytes

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Packed cannot be read without a copy")
        if self._lines:
            return np.asarray(self._lines.plain().cpu().numpy(), dtype)
        if not self._storage:
            return np.array(self._panels, dtype, order="C")
        return np.asarray(self._storage.unpacked(self.dtype).reshape(self.shape), dtype)

    def __matmul__(self, other: Any) -> Any:
        return sys.modules["lowgemm"].matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return sys.modules["lowgemm"].matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`numpy.matmul`, which is what `@` and `@=` call, would wrap in the operands' type."""
        out = options.get("out", (None,))
        if any(isinstance(x, Packed) for x in out):
            raise TypeError("a Packed is immutable, so it cannot be out")
        usual = options.keys() <= {"out", "dtype", "axes"} and options.get("axes") in _IN_PLACE_AXES
        if ufunc is np.matmul and usual:
            return sys.modules["lowgemm"].matmul(*inputs, out=out[0], dtype=options.get("dtype"))
        if ufunc.signature:
            raise _refusal(ufunc.__name__)
        plain = (np.asarray(x) if isinstance(x, Packed) else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        matrices = function is np.dot and all(np.ndim(x) in (1, 2) for x in args)
        if function is np.linalg.matmul or (matrices and len(args) == 2):
            return sys.modules["lowgemm"].matmul(*args, **options)
        if function.__name__ in _OTHER_PRODUCTS:
            raise _refusal(function.__name__)
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self._lines.plain() if self._lines else np.asarray(self)}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"numpy's {name} would unpack a Packed and wrap in its type; call lowgemm.matmul, "
        "or pass numpy.asarray(packed) if that is what you want"
    )


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. It is a snapshot."""
    return b if isinstance(b, Packed) else Packed(b)
