"""Checking natively that an array's values lie in a range."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.function import Function
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import I64, POINTER, DType, Value


@dataclass(frozen=True)
class Scan(Routine):
    """Returns 1 if all of `count` elements lie in [low, high], a range of `dtype` that holds 0."""

    dtype: DType

    parameters = (POINTER, I64, I64, I64, I64)  # first element, count, stride, low, high
    returns = I64

    def emit(self, f: Function, first: Value, count: Value, stride: Value, *bounds: Value) -> None:
        dtype, lanes = self.dtype, self.target.vector_bytes // self.dtype.itemsize
        low, high = (bound.to(dtype) for bound in bounds)
        least, most = (f.variable(f.constant(0, dtype, lanes)) for _ in range(2))
        for contiguous in f.either(stride.eq(dtype.itemsize)):
            for span in f.spans(count, [4 * lanes] if contiguous else [], tail=lanes):
                step = None if contiguous else stride
                address = first + span.start * stride
                values = f.load(address, dtype, span.width, count=span.count, stride=step)
                least.set(least.min(shuffles.reduce(values, Value.min, lanes)))
                most.set(most.max(shuffles.reduce(values, Value.max, lanes)))
        inside = (shuffles.reduce(least, Value.min) >= low) & (shuffles.reduce(most, Value.max) <= high)
        f.ret(inside.to(I64))
