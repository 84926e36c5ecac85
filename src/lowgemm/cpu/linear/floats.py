"""A layer's input and output types, to and from float32."""

from __future__ import annotations

from lowgemm.cpu.codegen import halves
from lowgemm.cpu.codegen.function import Function, Span
from lowgemm.cpu.codegen.values import F16, F32, U32, DType, Value
from lowgemm.model.problem import BFLOAT16


def load(f: Function, dtype: DType, first: Value, span: Span, stride: Value | None = None) -> Value:
    address = first + span.start * (dtype.itemsize if stride is None else stride)
    stored = f.load(address, halves.carrier(dtype), span.width, count=span.count, stride=stride)
    if dtype == BFLOAT16:
        return (stored.to(U32) << 16).view(F32)
    return halves.widen(f.target, stored) if dtype == F16 else stored


def store(f: Function, dtype: DType, first: Value, span: Span, real: Value) -> None:
    if dtype == BFLOAT16:
        real = halves.to_bfloat16(real)
    elif dtype == F16:
        real = halves.narrow(f.target, real)
    f.store(first + span.start * dtype.itemsize, real, count=span.count)
