"""Number formats. The engine knows values by these, and not by the types of NumPy or torch."""

from __future__ import annotations

import enum
import functools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

type Array = npt.NDArray[Any]
type DType = np.dtype[Any]


class Encoding(enum.IntEnum):
    BOOL = 0  # any bits but zeros stand for 1
    UNSIGNED = 1
    SIGNED = 2
    FLOAT = 3


class Scales(NamedTuple):
    """Each group of values along K has a scale and a zero point of its own."""

    format: Format
    longest: int  # a bound on the size of a group, which itself is known only at run time
    has_offsets: bool = False  # a float that is added to a group's values, for its zero point


class Format(NamedTuple):
    name: str
    bits: int
    encoding: Encoding
    exponent_bits: int = 0
    scales: Scales | None = None

    @property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.encoding is Encoding.FLOAT

    @property
    def is_signed(self) -> bool:
        return self.encoding is Encoding.SIGNED

    @property
    def is_sub_byte(self) -> bool:
        """Whether it is an integer of fewer than 8 bits. In an array, each still takes a byte."""
        return self.bits < 8 and not self.is_float

    @property
    def sums(self) -> Format:
        """In which products of such values are summed, unless a call asks for another."""
        if self.is_float or self.scales:
            return F64 if self.bits > 32 else F32
        return I32 if self.bits <= 8 else I64

    @property
    def in_numpy(self) -> bool:
        return self.name in _NUMPYS_OWN

    @property
    def is_named(self) -> bool:
        """Whether NumPy knows its name. Importing `ml_dtypes` teaches it those that it lacks."""
        return self.name in np.sctypeDict

    @property
    def dtype(self) -> DType:
        """Of a host array of such values. One that has no name yet is a record of bits."""
        return _dtype(self, self.is_named)

    def __repr__(self) -> str:
        return f"{self.name} with {self.scales}" if self.scales else self.name


def integer(itemsize: int, signed: bool = False) -> Format:
    name, encoding = ("int", Encoding.SIGNED) if signed else ("uint", Encoding.UNSIGNED)
    return Format(f"{name}{8 * itemsize}", 8 * itemsize, encoding)


BOOL = Format("bool", 8, Encoding.BOOL)
I8, I16, I32, I64 = (integer(size, signed=True) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = map(integer, (1, 2, 4, 8))
F16 = Format("float16", 16, Encoding.FLOAT, exponent_bits=5)
BF16 = Format("bfloat16", 16, Encoding.FLOAT, exponent_bits=8)
F32 = Format("float32", 32, Encoding.FLOAT, exponent_bits=8)
F64 = Format("float64", 64, Encoding.FLOAT, exponent_bits=11)
E4M3 = Format("float8_e4m3fn", 8, Encoding.FLOAT, exponent_bits=4)  # with NaN, but no infinity
E5M2 = Format("float8_e5m2", 8, Encoding.FLOAT, exponent_bits=5)
E2M1 = Format("float4_e2m1fn", 4, Encoding.FLOAT, exponent_bits=2)  # with neither
BITS = Format("bits", 8, Encoding.UNSIGNED)  # eight flags; a "product" counts those that differ

I7 = Format("int7", 8, Encoding.SIGNED)  # in a byte, as a layer or `pack` holds such values
# Bytes that AVX2 can multiply without widening them: see `small_sums.py`.
SMALL_PAIRS = Format("small pairs", 8, Encoding.SIGNED)  # one step fits int16
SMALL_QUADS = Format("small quads", 8, Encoding.SIGNED)  # two steps do
SMALL_SUMS = Format("small sums", 8, Encoding.SIGNED)  # three do, if the other factor is centred
BYTE_SAFE = (SMALL_PAIRS, SMALL_QUADS, SMALL_SUMS)

INTEGERS = (BOOL, I8, U8, I16, U16, I32, U32, I64, U64)
SUB_BYTE = tuple(
    Format(f"{name}{bits}", bits, encoding)
    for bits in (1, 2, 4)
    for name, encoding in (("uint", Encoding.UNSIGNED), ("int", Encoding.SIGNED))
)
TINY_FLOATS = (E4M3, E5M2, E2M1)  # which are never a result
FLOATS = (F16, BF16, F32, F64)
OPERANDS = (*INTEGERS, *SUB_BYTE, *TINY_FLOATS, *FLOATS)
BY_NAME = {x.name: x for x in (*OPERANDS, BITS)}
_NUMPYS_OWN = frozenset(x.name for x in (*INTEGERS, F16, F32, F64))


@functools.cache
def _dtype(format: Format, is_named: bool) -> DType:
    return np.dtype(format.name if is_named else [(format.name, f"u{format.itemsize}")])


@functools.lru_cache(maxsize=256, typed=True)
def find(dtype: Any) -> Format | None:
    """The format of an array with this `dtype`, whichever library it is from, if we have one."""
    if isinstance(dtype, Format):
        return dtype
    if fields := getattr(dtype, "names", None):
        format = BY_NAME.get(fields[0])
        return format if format and _dtype(format, False) == dtype else None
    return BY_NAME.get(getattr(dtype, "name", None) or str(dtype).removeprefix("torch."))


def of(array: Any) -> Format:
    """For an array that has been checked."""
    format = find(array.dtype)
    assert format, array.dtype
    return format


def result_of(a: Format, b: Format) -> Format:
    """The default for a product."""
    if not (a.is_float or b.is_float):
        return max(a.sums, b.sums, key=lambda x: x.bits)
    if F64 in (a, b) or any(x.bits > 16 and not x.is_float for x in (a, b)):
        return F64
    floats = {a, b}.intersection(FLOATS)
    return floats.pop() if len(floats) == 1 else F32
