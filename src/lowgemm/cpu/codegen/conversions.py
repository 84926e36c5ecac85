"""Converting between any two formats. The narrow floats go by way of float32."""

from __future__ import annotations

import numpy as np

from lowgemm.cpu.codegen import shuffles
from lowgemm.cpu.codegen.target import Target
from lowgemm.cpu.codegen.values import HALF, Value, call, constant
from lowgemm.model.formats import (
    BF16,
    BOOL,
    E2M1,
    E4M3,
    F16,
    F32,
    I8,
    I16,
    I32,
    TINY_FLOATS,
    U8,
    U16,
    U32,
    Format,
)

_REBIAS = (127 - 15) << 23  # between the exponent fields of float32 and float16
_INFINITY = 0x7F800000


def convert(target: Target, value: Value, format: Format) -> Value:
    """Floats round to the nearest, ties to even. Otherwise it is as `Value.to`."""
    if value.format == format:
        return value
    if value.format in TINY_FLOATS and format == BF16:
        return _tiny_to_bfloat16(target, value)
    if value.format == BOOL:  # NumPy takes any non-zero byte for True
        value = value.view(U8).min(1).view(I8)
    elif value.format.is_sub_byte:  # the byte's other bits may hold anything
        half, mask = value.format.is_signed << value.format.bits - 1, (1 << value.format.bits) - 1
        value = ((value.view(I8) & mask) ^ half) - half
    elif value.format in TINY_FLOATS:
        value = _from_tiny(target, value)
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


def _from_tiny(target: Target, value: Value) -> Value:
    """Its fields, moved to where float16 has them, are worth a power of two too little."""
    format, byte = value.format, value.view(I8)
    if format == E2M1:  # `ml_dtypes` takes any bit above the magnitude for the sign
        byte = (byte & 7) | (byte.view(U8) > 7).select(byte.like(-128), 0)
    shift, word = 11 - format.bits + format.exponent_bits, byte.to(I16)
    magnitudes = (1 << format.bits - 1) - 1
    half = (word << shift) & (magnitudes << shift) | word & -0x8000
    if format == E4M3:  # the sign has been copied up, so one mask serves
        half = (word & 0x7F).eq(0x7F).select(0x7E00, (word << shift) & ~0x4000)
    real, gain = _from_float16(target, half.view(U16)), 16 - (1 << format.exponent_bits - 1)
    return real * 2.0**gain if gain else real


def _tiny_to_bfloat16(target: Target, value: Value) -> Value:
    """It is exact. With AVX-512, two permutations look the magnitude up in a table."""
    if "avx512bw" not in target.features or value.lanes % 32 or value.format == E2M1:
        return (_from_tiny(target, value).view(U32) >> 16).to(U16).view(BF16)
    if value.lanes > 32:
        return shuffles.concat([_tiny_to_bfloat16(target, x) for x in shuffles.split(value, 32)])
    word, table = value.view(I8).to(I16), _bfloat16_magnitudes(value.format)
    parts = [constant(word.builder, table[first : first + 32], I16) for first in range(0, 128, 32)]
    low, high = (
        call(word.builder, "llvm.x86.avx512.vpermi2var.hi.512", I16, [x, word, y], lanes=32)
        for x, y in (parts[:2], parts[2:])
    )
    return ((word & 64).eq(0).select(low, high) | word & -0x8000).view(BF16)


def _bfloat16_magnitudes(format: Format) -> list[int]:
    """Of each code of an 8-bit float that has no sign bit."""
    shift, codes = 3 + format.exponent_bits, np.arange(128, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        real = (codes << shift).view("f2").astype("f4") * 2 ** (
            16 - 2 ** (format.exponent_bits - 1)
        )
    real[-1] = np.nan
    return [int(bits) >> 16 for bits in real.view(np.uint32)]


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
