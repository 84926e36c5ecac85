"""`pack_filters`: laying out a convolution's filters once."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.checks import check_operand
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.operands.packed import Panels
from lowgemm.model import formats
from lowgemm.model.arguments import as_array
from lowgemm.model.formats import Array, DType
from lowgemm.model.packed import PackedMatrix, Prepared
from lowgemm.model.stages import Frozen
from lowgemm.model.windows import check_groups, is_depthwise, is_first_layer


def as_columns(w: Any) -> Any:
    """The matrix with a filter in each column. It is a view if each filter is contiguous."""
    filters, height, width, channels = w.shape
    return w.reshape(filters, height * width * channels).T


class Filters(Prepared, Frozen):
    """An immutable snapshot of a convolution's filters, in the fastest kernel's layout.

    It pickles as its plain values, and `numpy.asarray` gives them back.
    """

    __module__ = "lowgemm"
    shape: tuple[int, ...]
    dtype: DType
    groups: int

    def __init__(self, w: npt.ArrayLike, groups: int = 1) -> None:
        if hasattr(self, "held"):
            raise AttributeError("Filters is immutable")
        array = as_array("w", w)
        groups = check_groups(array.shape, groups)
        check_operand("w", array)
        columns = as_columns(array)
        is_first = is_first_layer(array.shape) and not formats.of(array).is_float
        if is_first or is_depthwise(array.shape, groups) or not array.size:
            held = CPU.admitted(columns.copy())  # their layout depends on the call
        elif groups == 1:  # a larger window is read only by kernels that take panels
            held = CPU.pack(columns, few_columns_too=array.shape[1:3] != (1, 1))
        else:
            held = Panels.of_parts(CPU.admitted(columns), groups)
        self._set(held=held, _native=getattr(held, "_native", held))
        self._set(shape=array.shape, dtype=array.dtype, groups=groups)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return int(self.held.nbytes)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Filters cannot be read without a copy")
        columns = self.held.plain() if isinstance(self.held, PackedMatrix) else self.held
        return np.array(columns.T, dtype, order="C").reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {"w": np.asarray(self), "groups": self.groups}

    def __repr__(self) -> str:
        return f"Filters(shape={self.shape}, dtype={formats.of(self)}, groups={self.groups})"


def pack_filters(w: npt.ArrayLike, *, groups: int = 1) -> Filters:
    """Lay out `w`, of shape (filters, KH, KW, C / groups), for many calls of `conv2d`."""
    if isinstance(w, Filters):
        return w if groups in (1, w.groups) else Filters(w, groups)
    return Filters(w, groups)
