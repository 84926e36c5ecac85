"""Reading a call's Python objects into buffers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import Structure, c_int64, c_void_p

import numpy as np

from lowgemm.cpu.abi import SLOTS, Buffer, Kind
from lowgemm.cpu.binding import cpython, tensors
from lowgemm.cpu.binding.cpython import Descr, NdArray, has_type, tuple_item
from lowgemm.cpu.codegen import POINTER, Function, Ref, Value
from lowgemm.cpu.operands import scan
from lowgemm.cpu.operands.packed import code_of
from lowgemm.model import formats
from lowgemm.model.call import Call
from lowgemm.model.formats import I32, I64, U8, U64, DType
from lowgemm.model.geometry import Slot
from lowgemm.model.packed import Prepared
from lowgemm.model.stages import Stage

_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_FUNCTIONS = """
    PyType_IsSubtype PyObject_GetAttr PyLong_AsLongLong PyErr_Occurred PyBytes_AsString PyTuple_Size
"""

# The code of each of NumPy's own types, by its number. Any number past the end is another's type.
_CODES = np.zeros(32, np.uint8)
for _type in map(np.dtype, "?bBhHiIlLqQefd"):
    _CODES[_type.num] = code_of(formats.BY_NAME[_type.name])


class _Foreign(Structure):
    _fields_ = (("dtype", c_void_p), ("code", c_int64))


_foreign = (_Foreign * 32)()  # it ends at a null


def admit(dtype: DType) -> None:
    """From now on, arrays with this very `dtype` object are read, although NumPy lacks the type."""
    format, known = formats.find(dtype), [x.dtype for x in _foreign[:-1]]
    if format and not format.in_numpy and id(dtype) not in known and None in known:
        _foreign[known.index(None)] = _Foreign(cpython.pinned(dtype), code_of(format))


def imports() -> dict[str, int]:
    types = cpython.identities(int=int, tuple=tuple, bytes=bytes, integer=np.integer, stage=Stage)
    objects = cpython.identities(prepared=Prepared, zero=0, native_name=sys.intern("_native"))
    tables = {"codes": _CODES.ctypes.data, "foreign": ctypes.addressof(_foreign)}
    library = {"library": ctypes.addressof(tensors.library)}
    return types | objects | tables | library | cpython.addresses(_FUNCTIONS.split())


class Arguments:
    """The fields of a `Call`. Those that the caller left out have their defaults."""

    def __init__(self, f: Function, first: Value, count: Value) -> None:
        self.f, self.first, self.count = f, first, count
        self.none, self.stage_key = f.symbol("none"), f.variable(0)
        self.library = Ref(f, f.symbol("library"), tensors.Library)

    def __getitem__(self, name: str) -> Value:
        """For a field whose default is None, or that is sure to be there."""
        index = Call._fields.index(name)
        given = self.f.load(self.first + (self.count - 1).min(index) * 8, POINTER)
        return (self.count > index).select(given, self.none)

    def is_tensor(self, name: str) -> Value:
        return has_type(self.f, self[name], self.library.tensor_type)

    def read(self, job: Ref, buffers: Ref, decline_if: Callable[[Value], None]) -> None:
        f, self.decline_if = self.f, decline_if
        self.numbers = f.stack(8 * SLOTS)
        job.slots, buffers[Slot.OUT].code = f.constant(Slot.A_ZERO), 0
        slots, parameters = f.variable(self.count.min(Slot.PARAMETERS)), f.variable(self.first)
        with f.when(self["output"].ne(self.none)):
            native = self._native(self["output"], "stage")
            decline_if(~has_type(f, native, f.symbol("tuple")))
            slots.set(f.call("PyTuple_Size", I64, native) + (Slot.PARAMETERS - 2))
            decline_if((slots < Slot.PARAMETERS) | (slots > SLOTS))
            self.stage_key.set(f.call("PyLong_AsLongLong", I64, tuple_item(f, native, 0)))
            with f.when((for_source := tuple_item(f, native, 1)).ne(self.none)):
                job.for_source = Ref(f, for_source, NdArray).data
            parameters.set(native + (cpython.TUPLE_ITEMS + 8 * (2 - Slot.PARAMETERS)))
        with f.loop(0, slots) as slot:
            objects = (slot < Slot.PARAMETERS).select(self.first, parameters)
            given = f.load(objects + slot * 8, POINTER)
            buffers[slot].code = 0
            is_zero_point = slot.eq(Slot.A_ZERO) | slot.eq(Slot.B_ZERO)
            absent = is_zero_point.select(f.symbol("zero"), self.none)
            with f.when(given.ne(absent) | (slot < Slot.OUT)):
                self._read_one(slot, given, buffers[slot], is_zero_point)
                job.slots = buffers[slot].code.ne(0).select(job.slots.max(slot + 1), job.slots)

    def _is_a(self, candidate: Value, name: str) -> Value:
        kind = Ref(self.f, candidate, cpython.Object).type
        return self.f.call("PyType_IsSubtype", I32, kind, self.f.symbol(name)).ne(0)

    def _decline_on_error(self, suspect: Value) -> None:
        f = self.f
        with f.when(suspect):
            failed = f.call("PyErr_Occurred", POINTER).ne(0)
            f.call("PyErr_Clear", None)  # Python's own checks will meet it again
            self.decline_if(failed)

    def _native(self, owner: Value, kind: str) -> Value:
        """Borrowed: the owner is immutable, and the caller holds it."""
        self.decline_if(~self._is_a(owner, kind))
        value = self.f.call("PyObject_GetAttr", POINTER, owner, self.f.symbol("native_name"))
        self._decline_on_error(value.eq(0))
        cpython.decref(self.f, value)
        return value

    def _read_one(self, slot: Value, given: Value, buffer: Ref, is_zero_point: Value) -> None:
        f, array = self.f, self.f.variable(given)
        with f.block() as done_if:
            with f.when(~cpython.is_array(f, given)):
                with f.when(is_tensor := has_type(f, given, self.library.tensor_type)):
                    read = f.run_at(
                        self.library.read, tensors.ReadTensor, tensor=given, to=buffer, is_plain=0
                    )
                    self.decline_if(read.eq(0))
                done_if(is_tensor)
                with f.when(slot.ne(Slot.B)):
                    self.decline_if((slot <= Slot.OUT) | (slot >= Slot.PARAMETERS))
                    self._read_number(slot, given, buffer, is_zero_point)
                done_if(slot.ne(Slot.B))
                array.set(self._native(given, "prepared"))
                with f.when(is_packed := has_type(f, array, f.symbol("bytes"))):
                    words = ctypes.sizeof(Buffer) // 8
                    stored = f.load(f.call("PyBytes_AsString", POINTER, array), I64, words)
                    f.store(buffer.address, stored)
                done_if(is_packed)
                self.decline_if(~cpython.is_array(f, array))
            self.decline_if(read_array(f, Ref(f, array.get(), NdArray), buffer, slot.eq(Slot.OUT)))

    def _read_number(self, slot: Value, given: Value, buffer: Ref, is_zero_point: Value) -> None:
        f = self.f
        with f.when(~has_type(f, given, f.symbol("int"))):
            self.decline_if(~self._is_a(given, "integer"))
        number = f.call("PyLong_AsLongLong", I64, given)
        self._decline_on_error(number.eq(-1))
        f.store(address := self.numbers + slot * 8, number)
        buffer.code = (number.eq(0) & is_zero_point).select(0, code_of(I64))
        buffer.data, buffer.ndim, buffer.itemsize, buffer.kind = address, 0, 8, Kind.NUMBER
        buffer.width = scan.width_of_value(number)


def read_array(f: Function, array: Ref, buffer: Ref, writes: Value) -> Value:
    """Returns whether native code cannot take it."""
    dtype = Ref(f, array.dtype, Descr)
    number = dtype.number.to(U64).min(len(_CODES) - 1).to(I64)
    buffer.code = f.load(f.symbol("codes") + number, U8)
    with f.when(buffer.code.eq(0)), f.loop(0, len(_foreign)) as index:
        known = Ref(f, f.symbol("foreign"), type(_foreign))[index]
        buffer.code = known.dtype.eq(array.dtype).select(known.code, buffer.code)
    buffer.data, buffer.shape, buffer.strides = array.data, array.shape, array.strides
    buffer.stride_unit, buffer.ndim, buffer.itemsize = 1, array.ndim, dtype.itemsize
    buffer.kind = Kind.ARRAY
    read_only = writes & (array.flags & cpython.WRITEABLE).eq(0)
    refused: Value = buffer.code.eq(0) | dtype.byteorder.eq(_SWAPPED) | read_only
    return refused
