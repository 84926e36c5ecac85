"""Making the arrays that a call returns."""

from __future__ import annotations

import numpy as np

from lowgemm.cpu.binding import cpython, scratch
from lowgemm.cpu.binding.cpython import NdArray, decref, null
from lowgemm.cpu.codegen import CACHE_LINE, POINTER, Function, Ref, Value
from lowgemm.model.formats import I32, U8

# From here up, a result is aligned to cache lines: split stores would cost more than the view does.
_ALIGNED_BYTES = 32 << 10
_FUNCTIONS = (
    "Py_IncRef",
    "Py_DecRef",
    "PyArray_NewFromDescr",
    "PyArray_SetBaseObject",
    "PyArray_Zeros",
)


def imports() -> dict[str, int]:
    return cpython.identities(ndarray=np.ndarray, byte=U8.dtype) | cpython.addresses(_FUNCTIONS)


def _bytes(f: Function, size: Value, zeroed: Value) -> Value:
    base, byte = f.variable(null(f)), f.symbol("byte")
    for zeros in f.either(zeroed):
        if zeros:  # their pages take no memory until they are written
            one, in_c_order = f.constant(1, I32), f.constant(0, I32)
            dtype = cpython.incref(f, byte)  # NumPy takes this reference over
            base.set(f.call("PyArray_Zeros", POINTER, one, size, dtype, in_c_order))
        else:
            base.set(cpython.new_array(f, byte, f.constant(1), size, null(f), null(f)))
    return base.get()


def new(
    f: Function,
    dtype: Value,
    ndim: Value,
    shape: Value,
    strides: Value,
    nbytes: Value,
    zeroed: Value,
) -> Value:
    """Null on an error. Sizes that wrap in `nbytes` are refused by NumPy, which sees the shape."""
    result = f.variable(null(f))
    for aligned in f.either(zeroed | ((nbytes >= _ALIGNED_BYTES) & (nbytes < 1 << 30))):
        if not aligned:
            result.set(cpython.new_array(f, dtype, ndim, shape, strides, null(f)))
            continue
        f.store(size := f.stack(8), nbytes + CACHE_LINE)
        base = _bytes(f, size, zeroed)
        with f.when(base.ne(0)):
            data = scratch.align(Ref(f, base, NdArray).data)
            result.set(cpython.new_array(f, dtype, ndim, shape, strides, data))
            for made in f.either(result.ne(0)):
                if made:
                    f.call("PyArray_SetBaseObject", I32, result, base)
                else:
                    decref(f, base)
    return result.get()
