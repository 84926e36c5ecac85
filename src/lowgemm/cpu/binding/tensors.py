"""CPU tensors on the native path, read through DLPack's C exchange interface.

Converting two tensors in Python takes longer than torch takes for a whole small product.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from ctypes import Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Annotated, Any

from lowgemm.cpu.abi import Buffer, Kind
from lowgemm.cpu.binding import cpython
from lowgemm.cpu.codegen import POINTER, Address, Function, Ref, Routine, Target, Value, compiler
from lowgemm.cpu.operands.packed import code_of
from lowgemm.model import formats
from lowgemm.model.errors import NoKernelError
from lowgemm.model.formats import E4M3, E5M2, I32, I64, Array, Format

_CPU = 1
# By DLPack's number for each kind of element, how our names for those start.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool", 10: E4M3.name, 12: E5M2.name}
_SIZES = 9  # an element has up to 8 bytes
_NAMES = {"requires_grad": sys.intern("requires_grad"), "is_neg": sys.intern("is_neg")}
_FUNCTIONS = "Py_DecRef PyErr_Clear PyObject_GetAttr PyObject_VectorcallMethod"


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
        ("parameter_type", c_void_p),
        ("read", c_void_p),  # `ReadTensor`
        ("describe", c_void_p),
        ("increment_version", c_void_p),
        ("codes", c_uint8 * ((max(_KINDS) + 1) * _SIZES)),
    )


library = Library()


@functools.cache
def admit(torch: Any) -> None:
    """From now on, the entry takes plain tensors."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        raise ImportError(
            f"torch {torch.__version__} is too old for lowgemm to read its tensors: "
            'run `pip install "lowgemm[torch]"`, or pass NumPy arrays'
        )
    exchange = _Exchange.from_address(cpython.capsule_pointer(capsule, b"dlpack_exchange_api"))
    if exchange.major == 1 and exchange.describe:
        for kind, start in _KINDS.items():
            for format in (x for x in formats.OPERANDS if x.name.startswith(start) and x.bits >= 8):
                library.codes[kind * _SIZES + format.itemsize] = code_of(format)
        library.describe, library.read = exchange.describe, compiler.address(ReadTensor(Target()))
        library.increment_version = cpython.pinned(torch.autograd.graph.increment_version)
        library.parameter_type = id(torch.nn.Parameter)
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


def note_write(f: Function, known: Ref, tensor: Value) -> None:
    """As `writing` does. An interrupted call has written too, so its exception is put aside."""
    exception = [f.stack(POINTER.itemsize) for _ in range(3)]
    f.call("PyErr_Fetch", None, *exception)
    cpython.decref(f, f.call("PyObject_CallOneArg", POINTER, known.increment_version, tensor))
    f.call("PyErr_Restore", None, *(f.load(part, POINTER) for part in exception))


@functools.cache
def converter(format: Format) -> Callable[[Array], Any]:
    """From an array of that format to a tensor on its memory."""
    torch, bits = sys.modules["torch"], formats.integer(format.itemsize).dtype
    if format.in_numpy:
        return torch.from_numpy  # type: ignore[no-any-return]
    return lambda array: torch.from_numpy(array.view(bits)).view(getattr(torch, format.name))


@dataclass(frozen=True)
class ReadTensor(Routine):
    """Returns 1, or 0 for a tensor that Python must look at first.

    `is_plain` promises that it is not negated, and that no gradient is to be recorded.
    """

    returns = I64

    def imports(self) -> dict[str, int]:
        known = cpython.identities(false=False, **_NAMES) | cpython.addresses(_FUNCTIONS.split())
        return known | {"library": ctypes.addressof(library)}

    def emit(
        self, f: Function, tensor: Address, to: Annotated[Ref, Buffer], is_plain: Value
    ) -> None:
        def give_up_if(condition: Value) -> None:
            with f.when(condition):
                f.call("PyErr_Clear", None)  # Python's own conversion will meet any error again
                f.ret(0)

        def expect_false(answer: Value) -> None:
            cpython.decref(f, answer)
            give_up_if(answer.ne(f.symbol("false")))

        known, found = Ref(f, f.symbol("library"), Library), Ref.on_stack(f, _Tensor)
        f.store(receiver := f.stack(POINTER.itemsize), tensor)
        method = (f.symbol("is_neg"), receiver, 1, cpython.null(f))  # DLPack ignores a negation
        with f.when(is_plain.eq(0)):
            expect_false(f.call("PyObject_VectorcallMethod", POINTER, *method))
        give_up_if(f.call_address(known.describe, I32, tensor, found.address).ne(0))
        kind, bits = found.kind.to(I64), found.bits.to(I64)
        give_up_if(found.device[0].ne(_CPU) | found.data.eq(0) | found.lanes.ne(1))
        give_up_if((kind > max(_KINDS)) | (bits > 64) | (bits % 8).ne(0))
        with f.when((kind > 1) & is_plain.eq(0)):  # an integer has no gradient
            expect_false(f.call("PyObject_GetAttr", POINTER, tensor, f.symbol("requires_grad")))
        to.data, to.shape, to.strides = found.data + found.offset, found.shape, found.strides
        to.stride_unit = to.itemsize = bits // 8
        to.ndim, to.kind, to.code = found.ndim, Kind.ARRAY, known.codes[kind * _SIZES + bits // 8]
        f.ret(to.code.ne(0).to(I64))
