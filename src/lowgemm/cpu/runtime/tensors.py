"""CPU tensors on the native path, read through DLPack's C exchange interface.

Converting two tensors in Python takes longer than torch takes for a whole small product. So the
entry hands a call whose `a` is a tensor to `OnTensors`, which calls it again with arrays.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from ctypes import Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowgemm.cpu.codegen import compiler
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine, Target
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.values import I32, I64, POINTER, Value
from lowgemm.cpu.kernels.abi import Slot
from lowgemm.cpu.runtime import cpython
from lowgemm.cpu.runtime.cpython import Object
from lowgemm.cpu.runtime.describe import TYPES, Arguments
from lowgemm.model.errors import NoKernelError
from lowgemm.model.problem import MAX_DIMENSIONS

_CPU = 1
_KINDS, _SIZES = "iuf...b", 9  # DLPack numbers the kinds so; an element has up to 8 bytes
_NAMES = {"requires_grad": sys.intern("requires_grad"), "is_neg": sys.intern("is_neg")}
_FUNCTIONS = """
    Py_IncRef Py_DecRef PyErr_Clear PyObject_GetAttr PyObject_VectorcallMethod PyObject_CallOneArg
    PyArray_NewFromDescr PyArray_EnsureArray PyErr_Fetch PyErr_Restore
"""


class _Exchange(Structure):
    """`DLPackExchangeAPI`, as far as it is used."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("_others", c_void_p * 4),
        ("describe", c_void_p),  # `dltensor_from_py_object_no_sync`, which may be null
    )


class _Tensor(Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),  # in elements
        ("offset", c_int64),
    )


class Library(Structure):
    """All null until a tensor has been seen."""

    _fields_ = (
        ("tensor_type", c_void_p),
        ("on_tensors", c_void_p),
        ("describe", c_void_p),
        ("from_numpy", c_void_p),
        ("increment_version", c_void_p),
        ("dtypes", c_void_p * (len(_KINDS) * _SIZES)),
    )


library = Library()


@functools.cache
def admit(torch: Any) -> None:
    """From now on, the entry takes plain tensors, if this torch has the interface."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return
    exchange = _Exchange.from_address(cpython.capsule_pointer(capsule, b"dlpack_exchange_api"))
    if exchange.major == 1 and exchange.describe:
        for dtype in TYPES.values():
            library.dtypes[_KINDS.index(dtype.kind) * _SIZES + dtype.itemsize] = cpython.pinned(
                dtype
            )
        library.describe, library.from_numpy = exchange.describe, cpython.pinned(torch.from_numpy)
        library.increment_version = cpython.pinned(torch.autograd.graph.increment_version)
        library.on_tensors = compiler.address(OnTensors(Target()))
        library.tensor_type = id(torch.Tensor)  # last, as it lets other threads in


@contextlib.contextmanager
def writing(out: Any) -> Iterator[None]:
    """Tell autograd that a tensor changes, so that a backward pass that needs its values fails."""
    refused = False
    try:
        yield
    except (TypeError, ValueError, OverflowError, NoKernelError):
        refused = True
        raise
    finally:
        torch = sys.modules.get("torch")
        if torch and isinstance(out, torch.Tensor) and not refused:
            torch.autograd.graph.increment_version(out)


@dataclass(frozen=True)
class OnTensors(Routine):
    """Returns what the entry does, but as a tensor, or as the `out` that was given."""

    parameters = (POINTER, POINTER)  # the entry, and its arguments
    returns = POINTER

    def imports(self) -> dict[str, int]:
        known = cpython.identities(none=None, false=False, ndarray=np.ndarray, **_NAMES)
        return (
            known | cpython.addresses(_FUNCTIONS.split()) | {"library": ctypes.addressof(library)}
        )

    def emit(self, f: Function, entry: Value, address: Value) -> None:
        given, own = Ref(f, address, Arguments), Ref.on_stack(f, Arguments)
        known, none = Ref(f, f.symbol("library"), Library), f.symbol("none")
        f.store(own.address, f.load(address, I64, ctypes.sizeof(Arguments) // I64.itemsize))
        result = f.variable(cpython.incref(f, none))
        with f.block() as give_up_if:
            with f.loop(0, Slot.STAGE) as slot:
                with f.when(Ref(f, given.arrays[slot], Object).type.eq(known.tensor_type)):
                    own.arrays[slot] = _as_array(f, known, given.arrays[slot], give_up_if)
            cpython.decref(f, result)
            result.set(f.call_address(entry, POINTER, cpython.null(f), own.address, 0))
            array, out = result.get(), given.arrays[Slot.OUT]
            with f.when(array.ne(none) & out.ne(own.arrays[Slot.OUT])):
                _increment_version(f, known, out)
            give_up_if(array.eq(0) | array.eq(none))
            for written in f.either(out.ne(none)):
                result.set(cpython.incref(f, out) if written else _as_tensor(f, known, array))
            cpython.decref(f, array)
        with f.loop(0, Slot.STAGE) as slot, f.when(own.arrays[slot].ne(given.arrays[slot])):
            cpython.decref(f, own.arrays[slot])
        f.ret(result)


def _increment_version(f: Function, known: Ref, tensor: Value) -> None:
    """An interrupted call has written too, so its exception is put aside meanwhile."""
    exception = [f.stack(POINTER.itemsize) for _ in range(3)]
    f.call("PyErr_Fetch", None, *exception)
    cpython.decref(f, f.call("PyObject_CallOneArg", POINTER, known.increment_version, tensor))
    f.call("PyErr_Restore", None, *(f.load(part, POINTER) for part in exception))


def _as_array(f: Function, known: Ref, tensor: Value, give_up_if: Callable[[Value], None]) -> Value:
    """A view that does not own its memory, for the length of the call."""

    def give_up_on_error(failed: Value) -> None:
        with f.when(failed):
            f.call("PyErr_Clear", None)  # Python's own conversion will meet it again
        give_up_if(failed)

    def give_up_unless_false(answer: Value) -> None:
        cpython.decref(f, answer)
        give_up_on_error(answer.ne(f.symbol("false")))

    f.store(receiver := f.stack(POINTER.itemsize), tensor)
    method = (f.symbol("is_neg"), receiver, 1, cpython.null(f))  # DLPack ignores a pending negation
    give_up_unless_false(f.call("PyObject_VectorcallMethod", POINTER, *method))
    found = Ref.on_stack(f, _Tensor)
    give_up_on_error(f.call_address(known.describe, I32, tensor, found.address).ne(0))
    kind, bits, ndim = (found[name].to(I64) for name in ("kind", "bits", "ndim"))
    give_up_if(found.device[0].ne(_CPU) | found.data.eq(0) | (ndim > MAX_DIMENSIONS))
    give_up_if((kind >= len(_KINDS)) | (bits > 64) | (bits % 8).ne(0) | found.lanes.ne(1))
    dtype, strides = known.dtypes[kind * _SIZES + bits // 8], f.stack(8 * MAX_DIMENSIONS)
    give_up_if(dtype.eq(0))
    with f.when(kind.eq(_KINDS.index("f"))):
        give_up_unless_false(f.call("PyObject_GetAttr", POINTER, tensor, f.symbol("requires_grad")))
    with f.loop(0, ndim * 8, 8) as axis:
        f.store(strides + axis, f.load(found.strides + axis) * (bits // 8))
    array = cpython.new_array(f, dtype, ndim, found.shape, strides, found.data + found.offset)
    give_up_on_error(array.eq(0))
    return array


def _as_tensor(f: Function, known: Ref, result: Value) -> Value:
    """Two vectors give a NumPy scalar, which has to become an array first."""
    array = f.call("PyArray_EnsureArray", POINTER, cpython.incref(f, result))
    tensor = f.variable(array)
    with f.when(array.ne(0)):
        tensor.set(f.call("PyObject_CallOneArg", POINTER, known.from_numpy, array))
        cpython.decref(f, array)
    return tensor.get()
