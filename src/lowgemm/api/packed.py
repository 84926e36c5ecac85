"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.operands import check_operand
from lowgemm.cpu import isa
from lowgemm.cpu.kernels.scan import range_of_width, width_of_range
from lowgemm.cpu.prepacked import Panels
from lowgemm.model.numbers import Range, as_array, factor_type
from lowgemm.model.problem import Array, DType, PackedOperand
from lowgemm.model.stages import Frozen


class Packed(PackedOperand, Frozen):
    """An immutable snapshot of a matrix, or a batch of them, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    _range: Range  # of integers
    _storage: Panels

    def __init__(self, values: npt.ArrayLike) -> None:
        if hasattr(self, "_panels"):
            raise AttributeError("Packed is immutable")
        b = as_array("b", values)
        check_operand("b", b)
        kept, witness = b.dtype, 0
        if b.dtype.kind != "f":
            self._set(_range=Range.of_values(b))
            widest = range_of_width(width_of_range(self._range))
            kept, witness = factor_type(b.dtype, widest), widest.low or widest.high
        matrices = b if b.ndim > 1 else b[:, None]
        self._set(_storage=Panels.of(*isa.packer(kept), matrices, kept))
        facade = self._storage.facade(b.dtype, witness)
        object.__setattr__(self, "_panels", facade if b.ndim > 1 else facade[:, 0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._panels.shape

    @property
    def ndim(self) -> int:
        return self._panels.ndim

    @property
    def dtype(self) -> DType:
        return self._panels.dtype

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._storage.storage.nbytes

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Packed cannot be read without a copy")
        return np.asarray(self._storage.unpacked(self.dtype).reshape(self.shape), dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": np.asarray(self)}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. It is a snapshot."""
    return b if isinstance(b, Packed) else Packed(b)
