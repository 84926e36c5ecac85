"""The parts of CPython's and NumPy's binary interfaces that generated code uses."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import Structure, c_char_p, c_int, c_int64, c_uint8, c_void_p, py_object
from typing import Any, ClassVar

import numpy as np
import numpy._core._multiarray_umath as numpy_core

from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Value, compiler
from lowgemm.cpu.runtime import system
from lowgemm.model.formats import I32

_HEAD = (("_counts", c_uint8 * (object.__basicsize__ - 8)), ("type", c_void_p))

TUPLE_ITEMS = tuple.__basicsize__  # where they start
_METH_FASTCALL = 0x80
WRITEABLE = 0x400
CONTIGUOUS = 0x1 | 0x2  # in C's order or in Fortran's

# Places in NumPy's table of C functions, which its ABI fixes.
_NUMPY_FUNCTIONS = {
    "PyArray_Return": 76,
    "PyArray_Zeros": 183,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
}


class Object(Structure):
    _fields_ = _HEAD


class NdArray(Structure):
    _fields_ = (
        *_HEAD,
        ("data", c_void_p),
        ("ndim", c_int),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("base", c_void_p),
        ("dtype", c_void_p),
        ("flags", c_int),
    )


class Descr(Structure):
    """A dtype, as NumPy 2 lays it out."""

    _fields_ = (
        *_HEAD,
        ("scalar_type", c_void_p),
        ("kind", c_uint8),
        ("char", c_uint8),
        ("byteorder", c_uint8),
        ("_former_flags", c_uint8),
        ("number", c_int),
        ("flags", c_int64),
        ("itemsize", c_int64),
    )


class _MethodDef(Structure):
    _fields_ = (("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p))


def _misread_fields() -> Iterator[str]:
    """Those that differ, on a sample array, from what Python reports for it."""
    array = np.zeros((3, 10), ">c16")[:, ::2]  # with no two fields alike
    dtype = array.dtype

    def differing(layout: type[Structure], value: object, **expected: int) -> Iterator[str]:
        fields = layout.from_address(id(value))
        for name, right in {"type": id(type(value)), **expected}.items():
            if getattr(fields, name) != right:
                yield f"{type(value).__name__}.{name}"

    yield from differing(Object, sample := (array, dtype))
    if c_void_p.from_address(id(sample) + TUPLE_ITEMS + 8).value != id(dtype):
        yield "a tuple's item"
    yield from differing(
        NdArray,
        array,
        data=array.ctypes.data,
        ndim=array.ndim,
        base=id(array.base),
        dtype=id(dtype),
        flags=array.flags.num,
    )
    yield from differing(
        Descr,
        dtype,
        kind=ord(dtype.kind),
        char=ord(dtype.char),
        byteorder=ord(dtype.byteorder),
        number=dtype.num,
        itemsize=dtype.itemsize,
    )
    # Last, because following these pointers is safe only once the fields around them are right.
    for name in ("shape", "strides"):
        pair = (c_int64 * 2).from_address(getattr(NdArray.from_address(id(array)), name))
        if tuple(pair) != getattr(array, name):
            yield f"ndarray.{name}"


def check_layouts() -> None:
    """Generated code reads these objects directly, and would crash on another layout."""
    if field := next(_misread_fields(), None):
        raise ImportError(
            f"lowgemm cannot run on Python {sys.version.split()[0]} with NumPy {np.__version__}: "
            f"{field} is not where it expects in memory. Upgrade lowgemm, or use an earlier "
            "64-bit CPython or NumPy 2."
        )


check_layouts()


def check_gil() -> None:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RuntimeError("lowgemm needs the GIL; run this Python with PYTHON_GIL=1")


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    return int(
        system.function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)(capsule, name)
    )


def addresses(names: Sequence[str]) -> dict[str, int]:
    table = capsule_pointer(numpy_core._ARRAY_API, None)
    in_table = {x: table + 8 * _NUMPY_FUNCTIONS[x] for x in names if x in _NUMPY_FUNCTIONS}
    found = {name: c_void_p.from_address(place).value or 0 for name, place in in_table.items()}
    return found | system.addresses(name for name in names if name not in found)


def identities(**objects: object) -> dict[str, int]:
    """The addresses of objects that live as long as the process."""
    return {name: id(value) for name, value in objects.items()}


def pinned(value: object) -> int:
    """The address of an object that is hereby made to live as long as the process."""
    system.function("Py_IncRef", None, py_object)(value)
    return id(value)


def builtin(name: bytes, routine: Routine) -> Any:
    """A Python function whose body is a routine that follows `METH_FASTCALL`."""
    definition = _MethodDef.from_address(system.permanent(ctypes.sizeof(_MethodDef)))
    definition.name, definition.flags = name, _METH_FASTCALL
    definition.code = compiler.address(routine)
    new = system.function("PyCFunction_NewEx", py_object, c_void_p, c_void_p, c_void_p)
    return new(ctypes.addressof(definition), None, None)


class ArrayFunction(Routine):
    """For `builtin`. Its `body` takes arrays, which are not checked, and it returns None."""

    returns = POINTER
    body: ClassVar[Callable[..., None]]

    def imports(self) -> dict[str, int]:
        return identities(none=None) | addresses(["Py_IncRef"])

    def emit(self, f: Function, _self: Address, given: Address, _count: Value) -> None:
        places = range(len(inspect.signature(self.body).parameters) - 1)
        self.body(f, *(Ref(f, f.load(given + 8 * i, POINTER), NdArray) for i in places))
        f.ret(incref(f, f.symbol("none")))


def null(f: Function) -> Value:
    return f.constant(0, POINTER)


def incref(f: Function, target: Value) -> Value:
    f.call("Py_IncRef", None, target)
    return target


def decref(f: Function, target: Value) -> None:
    f.call("Py_DecRef", None, target)  # accepts null


def new_array(
    f: Function,
    dtype: Value,
    ndim: Value,
    shape: Value,
    strides: Value,
    data: Value,
    flags: Value | None = None,
) -> Value:
    """A view of `data`, writable by default, or new memory if that is null. Null on an error."""
    flags = data.eq(0).select(0, f.constant(WRITEABLE, I32)) if flags is None else flags
    layout = (ndim.to(I32), shape, strides, data, flags, null(f))
    return f.call("PyArray_NewFromDescr", POINTER, f.symbol("ndarray"), incref(f, dtype), *layout)


def extent(array: Ref, axis: int) -> tuple[Value, Value]:
    """An axis's size, and its stride."""
    return array.f.load(array.shape + axis * 8), array.f.load(array.strides + axis * 8)


def has_type(f: Function, candidate: Value, kind: Value) -> Value:
    """Exactly that one."""
    exactly: Value = Ref(f, candidate, Object).type.eq(kind)
    return exactly


def is_array(f: Function, candidate: Value) -> Value:
    return has_type(f, candidate, f.symbol("ndarray"))


def tuple_item(f: Function, items: Value, index: int) -> Value:
    return f.load(items + (TUPLE_ITEMS + 8 * index), POINTER)
