"""Rounding float32 to bytes by x86's saturating packs, in half the usual operations."""

from __future__ import annotations

from lowgemm.cpu.codegen import Function, Target, Value, shuffles
from lowgemm.cpu.epilogue.site import Site
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import I8, I16, I32, U16, U32, Format
from lowgemm.model.geometry import Slot
from lowgemm.model.problem import Problem

_PREFIXES = {16: "llvm.x86.sse2.{}.128", 32: "llvm.x86.avx2.{}", 64: "llvm.x86.avx512.{}.512"}
_CURRENT_ROUNDING = 4


def merged(target: Target, problem: Problem) -> tuple[Operation, ...]:
    """Its operations, with one to round, narrow and add the zero point where that is safe."""
    operations, names = problem.epilogue, [x.name for x in problem.epilogue]
    if names[-4:] != ["round_even", "convert", "add", "store"] or not operations[-4].option:
        return operations
    rounding, _, adding, store = operations[-4:]
    zero = problem.layouts[adding.operands[0]]
    if target.architecture != "x86_64" or problem.sums != I32 or not zero or zero.across:
        return operations
    bounds = rounding.operands if rounding.option == "clamped bytes" else ()
    return (*operations[:-4], Operation("to_bytes", (*adding.operands, *bounds)), store)


def _nearest(f: Function, x: Value) -> Value:
    if x.nbytes == 64:
        rest = (
            f.constant(0, I32, x.lanes),
            f.constant(0xFFFF, U16),
            f.constant(_CURRENT_ROUNDING, I32),
        )
        return f.call("llvm.x86.avx512.mask.cvtps2dq.512", I32, x, *rest, lanes=x.lanes)
    name = {16: "llvm.x86.sse2.cvtps2dq", 32: "llvm.x86.avx.cvt.ps2dq.256"}[x.nbytes]
    return f.call(name, I32, x, lanes=x.lanes)


def _packed(f: Function, name: str, format: Format, vectors: list[Value]) -> list[Value]:
    """Each pair as one vector, block by block. A single vector pairs with itself."""
    pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
    intrinsic = _PREFIXES[vectors[0].nbytes].format(name)
    return [f.call(intrinsic, format, x, y, lanes=2 * x.lanes) for x, y in pairs]


def to_bytes(at: Site, x: Value, operation: Operation) -> Value:
    f, format, lanes = at.f, at.cursors[Slot.OUT].layout.format, at.f.target.vector_bytes // 4
    zero, *bounds = at.operands(operation)
    whole = x if x.lanes >= lanes else shuffles.concat([x] * (lanes // x.lanes))
    vectors = [_nearest(f, part) for part in shuffles.split(whole, lanes)]
    words = [v.intrinsic("sadd.sat", zero.to(I16)) for v in _packed(f, "packssdw", I16, vectors)]
    [mixed] = _packed(f, "packsswb" if format == I8 else "packuswb", format, words)
    if bounds:
        low, high = ((bound.to(I32) + zero).to(format) for bound in bounds)
        mixed = mixed.max(low).min(high)
    order = [4 * block + v for v in range(4) for block in range(lanes // 4)]
    return mixed.view(U32).shuffle(order).view(format).shuffle(range(x.lanes))
