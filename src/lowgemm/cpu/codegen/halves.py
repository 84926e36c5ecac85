"""16-bit floats. x86-64's baseline has no instruction for them, and no library to call."""

from __future__ import annotations

from lowgemm.cpu.codegen.routine import Target
from lowgemm.cpu.codegen.values import F16, F32, I32, U16, U32, DType, Value

_REBIAS = (127 - 15) << 23  # between the exponent fields
_INFINITY = 0x7F800000


def _in_hardware(target: Target) -> bool:
    return target.architecture == "aarch64" or "f16c" in target.features


def carrier(dtype: DType) -> DType:
    """The type to load and store `dtype` as: LLVM may convert a `half` just to move it."""
    return U16 if dtype == F16 else dtype


def widen(target: Target, bits: Value) -> Value:
    """float16, given as its bits, to float32."""
    if _in_hardware(target):
        return bits.view(F16).to(F32)
    word = bits.to(I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    finite = (magnitude < 0x400).select(subnormal, normal)
    result = (magnitude >= 0x7C00).select(normal | _INFINITY, finite)
    return (result | ((word & 0x8000) << 16)).view(F32)


def to_bfloat16(real: Value) -> Value:
    """float32 to the bits of the nearest bfloat16, ties to even."""
    bits = real.view(U32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return real.eq(real).select(rounded, 0x7FC0).to(U16)


def narrow(target: Target, real: Value) -> Value:
    """float32 to the bits of the nearest float16, ties to even."""
    if _in_hardware(target):
        return real.to(F16).view(U16)
    word = real.view(I32)
    magnitude = word & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # The last bit of 0.5 is worth 2**-24, so this sum rounds just as a subnormal float16 does.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
    finite = (magnitude < _REBIAS + (1 << 23)).select(subnormal, normal.min(0x7C00))
    result = (magnitude > _INFINITY).select(0x7E00, finite)
    return (result | ((word >> 16) & 0x8000)).to(U16)
