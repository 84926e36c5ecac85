"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.operands import check_operand
from lowgemm.cpu import isa
from lowgemm.cpu.kernels.scan import range_of_width, width_of_range
from lowgemm.cpu.prepacked import Panels
from lowgemm.model import devices, forking
from lowgemm.model.numbers import Range, as_array, factor_type
from lowgemm.model.problem import Array, DType, PackedOperand
from lowgemm.model.stages import Frozen

_FEW_COLUMNS = 8  # panels of these would be mostly padding, so kernels read a plain copy


class Packed(PackedOperand, Frozen):
    """An immutable snapshot of a matrix, or a batch of them, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    shape: tuple[int, ...]
    dtype: DType
    _range: Range  # of integers
    _storage: Panels
    _lines: Any = None  # in place of those two, on a GPU
    is_cuda = False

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
        self._set(shape=b.shape, dtype=b.dtype)
        matrices = b if b.ndim > 1 else b[:, None]
        self._set(_storage=Panels.of(*isa.packer(kept), matrices, kept))
        facade = self._storage.facade(b.dtype, witness)
        if b.size and matrices.shape[-1] <= _FEW_COLUMNS:
            facade = matrices.mT.copy().mT
        object.__setattr__(self, "_panels", facade if b.ndim > 1 else facade[:, 0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        if self._lines:
            return int(self._lines.nbytes)
        return self._storage.storage.nbytes + self._panels.nbytes * bool(self._panels.strides[-1])

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Packed cannot be read without a copy")
        if self._lines:
            return np.asarray(self._lines.plain().cpu().numpy(), dtype)
        return np.asarray(self._storage.unpacked(self.dtype).reshape(self.shape), dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self._lines.plain() if self._lines else np.asarray(self)}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. It is a snapshot."""
    return b if isinstance(b, Packed) else Packed(b)
