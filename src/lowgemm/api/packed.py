"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.operands import check_operand
from lowgemm.cpu import catalog
from lowgemm.cpu.kernels import panels
from lowgemm.model.numbers import Range, as_array
from lowgemm.model.problem import Array, DType, PackedOperand
from lowgemm.model.stages import Frozen


class Packed(PackedOperand, Frozen):
    """An immutable snapshot of a matrix, or a batch of them, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    _range: Range

    def __init__(self, values: npt.ArrayLike) -> None:
        if hasattr(self, "_panels"):
            raise AttributeError("Packed is immutable")
        b = as_array("b", values)
        check_operand("b", b)
        laid_out = panels.pack(*catalog.packer(b.dtype), b if b.ndim > 1 else b[:, None])
        object.__setattr__(self, "_panels", laid_out if b.ndim > 1 else laid_out[:, 0])
        self._set(_range=Range.of_values(b))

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
        return panels.nbytes(catalog.packer(self.dtype)[1], self._matrices)

    @property
    def _matrices(self) -> Array:
        return self._panels if self.ndim > 1 else self._panels[:, None]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Packed cannot be read without a copy")
        plain = panels.unpack(catalog.packer(self.dtype)[1], self._matrices).reshape(self.shape)
        return np.asarray(plain, dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": np.asarray(self)}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. Later changes to `b` are not seen."""
    return b if isinstance(b, Packed) else Packed(b)
