"""Running generated code with the default rounding, whatever its thread was set to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lowgemm.cpu.codegen.routine import Function
from lowgemm.cpu.codegen.values import Value
from lowgemm.model.formats import I32, I64

_MXCSR_DEFAULT = 0x1F80  # round to nearest, keep subnormal numbers, trap nothing
_MXCSR_SETTINGS = 0xFFC0  # the other bits only record what has happened


def _read(f: Function) -> Value:
    if f.target.architecture == "aarch64":
        return f.call("llvm.aarch64.get.fpcr", I64)
    f.call("llvm.x86.sse.stmxcsr", None, slot := f.stack(I32.itemsize))
    return f.load(slot, I32)


def _write(f: Function, mode: Value) -> None:
    if f.target.architecture == "aarch64":
        f.call("llvm.aarch64.set.fpcr", None, mode)
    else:
        f.store(slot := f.stack(I32.itemsize), mode)
        f.call("llvm.x86.sse.ldmxcsr", None, slot)


@contextmanager
def standard_floats(f: Function) -> Iterator[None]:
    """LLVM may move arithmetic across this, so the body must be a call."""
    found = _read(f)
    default, settings = (0, -1) if found.format == I64 else (_MXCSR_DEFAULT, _MXCSR_SETTINGS)
    differs = (found & settings).ne(default)  # writing the register is slow, and seldom needed
    with f.when(differs):
        _write(f, found.like(default))
    yield
    with f.when(differs):
        _write(f, found)
