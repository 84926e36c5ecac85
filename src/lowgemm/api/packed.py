"""`pack`: laying a reused right operand out once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.checks import check_operand
from lowgemm.api.operand import Operand
from lowgemm.dispatch import backends
from lowgemm.model import devices, formats
from lowgemm.model.arguments import as_array
from lowgemm.model.formats import Array, DType
from lowgemm.model.packed import PackedMatrix, Prepared
from lowgemm.model.stages import Frozen


class Packed(Prepared, Operand, Frozen):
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

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self._plain()}

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={formats.of(self)})"


def pack(b: npt.ArrayLike) -> Packed:
    """Lay out `b` once, for many calls of `matmul(a, packed)`. It is a snapshot."""
    return b if isinstance(b, Packed) else Packed(b)
