"""Generated access to memory laid out by `ctypes`, so that one layout serves both sides."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from lowgemm.cpu.codegen.builder import Builder
from lowgemm.cpu.codegen.values import POINTER, Operand, Value
from lowgemm.model.formats import BY_NAME, Format


def _scalar_type(ctype: Any) -> Format:
    return POINTER if ctype is ctypes.c_void_p else BY_NAME[np.dtype(ctype).name]


class Ref:
    """A structure or array at a run-time address. Reading a scalar loads; assigning one stores."""

    f: Builder
    address: Value
    ctype: Any

    def __init__(self, f: Builder, address: Value, ctype: Any) -> None:
        vars(self).update(f=f, address=address, ctype=ctype)

    @classmethod
    def on_stack(cls, f: Builder, ctype: Any) -> Ref:
        return cls(f, f.stack(ctypes.sizeof(ctype)), ctype)

    def field(self, key: str | Operand) -> Ref:
        """A field by name or an element by index, not yet read."""
        if isinstance(key, str):
            offset = getattr(self.ctype, key).offset
            return Ref(self.f, self.address + offset, dict(self.ctype._fields_)[key])
        element = self.ctype._type_
        return Ref(self.f, self.address + key * ctypes.sizeof(element), element)

    def __getitem__(self, key: str | Operand) -> Any:
        member = self.field(key)
        if issubclass(member.ctype, ctypes.Structure | ctypes.Array):
            return member
        return self.f.load(member.address, _scalar_type(member.ctype))

    def __setitem__(self, key: str | Operand, value: Operand) -> None:
        member = self.field(key)
        format = _scalar_type(member.ctype)
        value = self.f.value(value, format)
        self.f.store(member.address, value if value.format == format else value.to(format))

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, value: Operand) -> None:
        self[name] = value
