"""Converting between any two formats. The narrow floats go by way of float32."""

from __future__ import annotations

from lowgemm.cpu.codegen.target import Target
from lowgemm.cpu.codegen.values import HALF, Value
from lowgemm.model.formats import BF16, BOOL, F16, F32, I32, U8, U16, U32, Format

_REBIAS = (127 - 15) << 23  # between the exponent fields of float32 and float16
_INFINITY = 0x7F800000


def convert(target: Target, value: Value, format: Format) -> Value:
    """Floats round to the nearest, ties to even. Otherwise it is as `Value.to`."""
    if value.format == format:
        return value
    if value.format == BOOL:  # NumPy takes any non-zero byte for True
        value = value.view(U8).min(1).to(I32 if format.is_float else U8)
    elif value.format in _NARROW:
        value = _NARROW[value.format][0](target, value.view(U16))
    if format in _NARROW:
        return _NARROW[format][1](target, value.to(F32)).view(format)
    return value.to(format)


def _in_hardware(target: Target) -> bool:
    """x86-64's baseline has no instruction for float16, and there is no library to call."""
    return target.architecture == "aarch64" or "f16c" in target.features


def _from_float16(target: Target, bits: Value) -> Value:
    if _in_hardware(target):
        return bits.view(HALF).to(F32)
    word = bits.to(I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    finite = (magnitude < 0x400).select(subnormal, normal)
    result = (magnitude >= 0x7C00).select(normal | _INFINITY, finite)
    return (result | ((word & 0x8000) << 16)).view(F32)


def _from_bfloat16(target: Target, bits: Value) -> Value:
    return (bits.to(U32) << 16).view(F32)


def _to_bfloat16(target: Target, real: Value) -> Value:
    bits = real.view(U32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return real.eq(real).select(rounded, 0x7FC0).to(U16)


def _to_float16(target: Target, real: Value) -> Value:
    if _in_hardware(target):
        return real.to(HALF).view(U16)
    word = real.view(I32)
    magnitude = word & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # The last bit of 0.5 is worth 2**-24, so this sum rounds just as a subnormal float16 does.
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - 0x3F000000
    finite = (magnitude < _REBIAS + (1 << 23)).select(subnormal, normal.min(0x7C00))
    result = (magnitude > _INFINITY).select(0x7E00, finite)
    return (result | ((word >> 16) & 0x8000)).to(U16)


# For each format: from its bits to float32, and back.
_NARROW = {F16: (_from_float16, _to_float16), BF16: (_from_bfloat16, _to_bfloat16)}
