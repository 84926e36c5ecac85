"""Seeing a flat buffer as a matrix, natively: NumPy takes longer than a small product does.

    as_matrix(buffer, layout)

returns the view, or None unless `buffer` is a plain, contiguous array that suits the layout.
"""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.cpu.binding import cpython
from lowgemm.cpu.binding.cpython import NdArray, extent, is_array
from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Target, Value
from lowgemm.model.formats import I32, DType

_FUNCTIONS = "Py_IncRef PyBytes_AsString PyArray_NewFromDescr PyArray_SetBaseObject"


class _Layout(Structure):
    _fields_ = (
        ("dtype", c_void_p),  # only compared with the buffer's
        ("length", c_int64),
        ("shape", c_int64 * 2),
        ("strides", c_int64 * 2),
        ("flags", c_int64),  # that the buffer must have
    )


def layout(
    dtype: DType, length: int, shape: tuple[int, int], strides: tuple[int, int], writes: bool
) -> bytes:
    """`length` is how many elements the matrix reaches over. The caller keeps `dtype` alive."""
    fits = max(length, *shape, *strides) < 2**63
    return bytes(_Layout(id(dtype) * fits, length, shape, strides, cpython.WRITEABLE * writes))


@dataclass(frozen=True)
class AsMatrix(Routine):
    returns = POINTER

    def imports(self) -> dict[str, int]:
        known = cpython.identities(none=None, ndarray=np.ndarray)
        return known | cpython.addresses(_FUNCTIONS.split())

    def emit(self, f: Function, _self: Address, arguments: Address, _count: Value) -> None:
        buffer, described = (f.load(arguments + i * POINTER.itemsize, POINTER) for i in range(2))
        wanted = Ref(f, f.call("PyBytes_AsString", POINTER, described), _Layout)
        array = Ref(f, buffer, NdArray)
        with f.block() as decline_if:
            decline_if(~is_array(f, buffer))
            flags, (shape, strides) = array.flags, (wanted.shape.address, wanted.strides.address)
            decline_if(array.dtype.ne(wanted.dtype) | array.ndim.ne(1))
            decline_if((flags & cpython.CONTIGUOUS).eq(0) | (~flags & wanted.flags.to(I32)).ne(0))
            decline_if(extent(array, 0)[0] < wanted.length)
            view = cpython.new_array(
                f, array.dtype, f.constant(2), shape, strides, array.data, flags & cpython.WRITEABLE
            )
            with f.when(view.ne(0)):
                f.call("PyArray_SetBaseObject", I32, view, cpython.incref(f, buffer))
            f.ret(view)
        f.ret(cpython.incref(f, f.symbol("none")))


def _load(*arguments: Any) -> Any:
    global as_matrix
    as_matrix = cpython.builtin(b"lowgemm_as_matrix", AsMatrix(Target()))
    return as_matrix(*arguments)


as_matrix = _load
