"""The end of a `Requantize` as one operation, on x86."""

from __future__ import annotations

from lowgemm.cpu.codegen import Target, Value, rounding
from lowgemm.cpu.epilogue.site import Site
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import I32
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import Problem


def merged(target: Target, problem: Problem) -> tuple[Operation, ...]:
    """Its operations, with one to round, narrow and add the zero point where that is safe."""
    operations, names = problem.epilogue, [x.name for x in problem.epilogue]
    if names[-4:] != ["round_even", "convert", "add", "store"] or not operations[-4].option:
        return operations
    nearest, _, adding, store = operations[-4:]
    zero = problem.layouts[adding.operands[0]]
    if target.architecture != "x86_64" or problem.sums != I32 or not zero or zero.across:
        return operations
    bounds = nearest.operands if nearest.option == "clamped bytes" else ()
    return (*operations[:-4], Operation("to_bytes", (*adding.operands, *bounds)), store)


def to_bytes(at: Site, x: Value, operation: Operation) -> Value:
    format, (zero, *bounds) = at.cursors[Slot.OUT].layout.format, at.operands(operation)
    result = rounding.saturated(at.f, x, format, zero)
    if bounds:
        low, high = ((bound.to(I32) + zero).to(format) for bound in bounds)
        return result.max(low).min(high)
    return result
