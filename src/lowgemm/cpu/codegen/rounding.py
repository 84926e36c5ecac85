"""Rounding float32 to bytes. x86's saturating packs take half the usual operations."""

from __future__ import annotations

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.routine import Function
from lowgemm.cpu.codegen.values import Value
from lowgemm.model.formats import I8, I16, I32, U16, U32, Format

_PREFIXES = {16: "llvm.x86.sse2.{}.128", 32: "llvm.x86.avx2.{}", 64: "llvm.x86.avx512.{}.512"}
CURRENT_ROUNDING = 4  # an immediate of AVX-512


def rounded(f: Function, x: Value, format: Format, zero: int = 0) -> Value:
    """To the nearest integer, plus `zero`, for results that fit the format."""
    lanes = f.target.vector_bytes // 4
    if f.target.architecture == "x86_64" and format.bits == 8 and x.lanes in (2 * lanes, 4 * lanes):
        return saturated(f, x, format, f.constant(zero, I16) if zero else None)
    return (x.nearest_integer() + zero).to(format)


def saturated(f: Function, x: Value, format: Format, zero: Value | None) -> Value:
    """On x86, for up to four vectors that fit int32."""
    lanes = f.target.vector_bytes // 4
    whole = x if x.lanes >= lanes else shuffles.concat([x] * (lanes // x.lanes))
    words = _packed(f, "packssdw", I16, [_nearest(f, v) for v in shuffles.split(whole, lanes)])
    words = words if zero is None else [v.intrinsic("sadd.sat", zero.to(I16)) for v in words]
    [mixed] = _packed(f, "packsswb" if format == I8 else "packuswb", format, words)
    order = [4 * block + v for v in range(4) for block in range(lanes // 4)]
    return mixed.view(U32).shuffle(order).view(format).shuffle(range(x.lanes))


def _nearest(f: Function, x: Value) -> Value:
    if x.nbytes == 64:
        rest = f.constant(0, I32, 16), f.constant(0xFFFF, U16), f.constant(CURRENT_ROUNDING, I32)
        return f.call("llvm.x86.avx512.mask.cvtps2dq.512", I32, x, *rest, lanes=x.lanes)
    name = {16: "llvm.x86.sse2.cvtps2dq", 32: "llvm.x86.avx.cvt.ps2dq.256"}[x.nbytes]
    return f.call(name, I32, x, lanes=x.lanes)


def _packed(f: Function, name: str, format: Format, vectors: list[Value]) -> list[Value]:
    """Each pair as one vector, block by block. A single vector pairs with itself."""
    pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
    intrinsic = _PREFIXES[vectors[0].nbytes].format(name)
    return [f.call(intrinsic, format, x, y, lanes=2 * x.lanes) for x, y in pairs]
