"""Checks of single arguments. Each error names the argument and shows the value."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from lowgemm.model import devices
from lowgemm.model.problem import Array, DType

Choice = TypeVar("Choice")

_AT_ONCE = 1 << 24  # elements in one NumPy call, which Ctrl-C cannot interrupt


class Range(NamedTuple):
    """Inclusive bounds, in Python's unbounded integers."""

    low: int
    high: int

    @classmethod
    def of_type(cls, dtype: DType) -> Range:
        return cls(0, 1) if dtype.kind == "b" else cls(np.iinfo(dtype).min, np.iinfo(dtype).max)

    @classmethod
    def of_values(cls, values: npt.ArrayLike) -> Range:
        array = distinct(np.asarray(values))
        if array.size <= _AT_ONCE:
            return cls(int(array.min()), int(array.max())) if array.size else cls(0, 0)
        axis = max(range(array.ndim), key=lambda x: abs(array.strides[x]) * (array.shape[x] > 1))
        x, y = map(cls.of_values, np.array_split(array, 2, axis))
        return cls(min(x.low, y.low), max(x.high, y.high))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def holds(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high

    def plus(self, other: Range) -> Range:
        return Range(self.low + other.low, self.high + other.high)

    def minus(self, other: Range) -> Range:
        return Range(self.low - other.high, self.high - other.low)

    def times(self, other: Range) -> Range:
        corners = [x * y for x in self for y in other]
        return Range(min(corners), max(corners))


class Ranges(NamedTuple):
    """Of everything that goes into a sum. `out` is zero unless the sum is added to it."""

    a: Range
    b: Range
    a_zero: Range
    b_zero: Range
    bias: Range
    out: Range

    def factors(self) -> tuple[Range, Range]:
        """Of a and b, less their zero points."""
        return self.a.minus(self.a_zero), self.b.minus(self.b_zero)

    def sums(self, depth: int) -> Range:
        """At any K up to `depth`."""
        a, b = self.factors()
        return a.times(b).times(Range(0, depth)).plus(self.bias).plus(self.out)

    def shifted(self, a_bits: int, b_bits: int) -> Ranges:
        """With that many low bits dropped from each operand and its zero point."""
        pairs = zip(self, (a_bits, b_bits, a_bits, b_bits, 0, 0), strict=True)
        return Ranges(*(Range(x.low >> bits, x.high >> bits) for x, bits in pairs))


def factor_type(dtype: DType, values: Range, kept: int = 8, prefer_unsigned: bool = False) -> DType:
    """The narrowest type to multiply an operand in, when `kept` low bytes of the sum matter."""
    if dtype.itemsize == 1 or dtype.kind == "f":
        return dtype
    # x86 multiplies unsigned bytes of A by signed bytes of B.
    for name in (*(("u1", "i1") if prefer_unsigned else ("i1", "u1")), "i2", "i4"):
        if Range.of_type(np.dtype(name)).holds(values) or np.dtype(name).itemsize >= kept:
            return np.dtype(name)
    return np.dtype(np.int64)


def distinct(array: Array) -> Array:
    """The array with each broadcast axis cut to one element."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def as_array(name: str, values: Any) -> Array:
    """A plain array in this machine's byte order. It shares the argument's memory where it can."""
    if type(values) is np.ndarray and values.dtype.isnative:
        return values
    # Touching `np.ma` would import it, and a fork in the middle of an import hangs the child.
    if isinstance(values, np.ndarray) and np.any(getattr(values, "_mask", False)):
        raise TypeError(f"{name} has masked elements; choose their values with .filled()")
    if cause := _not_an_array(values):
        raise TypeError(f"{name} {cause}")
    try:
        foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        array = np.from_dlpack(_in_memory(values)) if foreign else np.asarray(values)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as an array in host memory: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _not_an_array(values: Any) -> str | None:
    """What is wrong with a container that NumPy would silently turn into objects or floats."""
    library, kind = type(values).__module__.partition(".")[0], type(values).__name__
    if library == "torch" and "sparse" in str(getattr(values, "layout", "")):
        return "is sparse, but lowgemm takes dense arrays; convert it with .to_dense()"
    if hasattr(values, "nnz") and hasattr(values, "todense"):
        return f"is sparse ({kind}), but lowgemm takes dense arrays; convert it with .todense()"
    if (library, kind) == ("lowgemm", "Quantized"):
        return (
            "is a Quantized, not an array; pass its .values, with its .zero as the zero point and "
            "its .scale in Dequantize, or give it to lowgemm.Linear as the weight"
        )
    if library == "pandas" and hasattr(values, "dtypes"):
        types = set(values.dtypes) if values.ndim > 1 else {values.dtype}
        names = ", ".join(sorted(map(str, types)))
        if not all(isinstance(x, np.dtype) for x in types) and np.any(values.isna()):
            return f"has missing values in pandas' type {names}; choose them with .fillna()"
        converted = np.asarray(values[:0] if values.ndim == 1 else values.iloc[:0]).dtype
        if all(x.kind in "biu" for x in types) and converted.kind not in "biu":
            return (
                f"has pandas columns of type {names}, which NumPy reads as {converted}; "
                "convert it with .to_numpy(np.int64)"
            )
    return None


def _in_memory(tensor: Any) -> Any:
    """Torch exports a tensor whose values are not in its memory as if they were."""
    if not hasattr(tensor, "resolve_neg"):
        return tensor
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("the tensor has no data")
    recording = sys.modules["torch"].is_grad_enabled()
    return (tensor if recording else tensor.detach()).resolve_neg()


def integers(name: str, values: Any) -> Array:
    """Whole numbers as an integer array, or as one of Python ints where they pass 64 bits."""
    array = as_array(name, devices.to_host(values))
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind == "b":
        return array.astype(np.int8)
    # NumPy turns a list that mixes int64 with uint64 into floats, and so loses digits.
    exact = np.array(values if isinstance(values, list | tuple) else array, dtype=object)
    for item in exact.flat:
        if not isinstance(item, int | float | np.integer | np.floating):
            raise TypeError(f"{name} must hold whole numbers, got {reprlib.repr(item)}")
        if isinstance(item, float | np.floating) and not float(item).is_integer():
            raise ValueError(f"{name} must hold whole numbers, got {item}")
    whole = np.array([int(item) for item in exact.flat], dtype=object).reshape(exact.shape)
    fits = Range.of_type(np.dtype(np.int64)).holds(Range.of_values(whole))
    return whole.astype(np.int64) if fits else whole


def finite_floats(name: str, values: Any) -> Array:
    """Finite numbers, copied only if they are not float32 or float64 already."""
    values = devices.to_host(values)
    is_tensor = hasattr(values, "detach") and values.is_floating_point()
    if is_tensor:  # NumPy cannot read one that is a parameter, or bfloat16
        values = values.detach() if values.element_size() > 2 else values.detach().float()
    array = as_array(name, values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(values)}")
    array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not np.isfinite(extreme):
            raise ValueError(f"{name} must be finite, got {extreme}")
    return array


def reals(name: str, values: Any) -> Array:
    """Finite numbers, as a new array of float64."""
    return finite_floats(name, values).astype(np.float64)


def is_bfloat16(dtype: Any) -> bool:
    return str(dtype) in ("bfloat16", "torch.bfloat16")


def as_dtype(name: str, given: Any, allowed: Sequence[npt.DTypeLike] = ()) -> DType:
    """Also takes torch's dtypes, by their names."""
    try:
        dtype: DType = np.dtype(str(given)[6:] if str(given).startswith("torch.") else given)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{name} must be a NumPy type, got {given!r}") from None
    if allowed and dtype not in allowed:
        names = ", ".join(np.dtype(x).name for x in allowed)
        raise TypeError(f"{name} must be one of {names}, got {dtype}")
    return dtype


def one_of(name: str, given: Choice, allowed: Sequence[Choice]) -> Choice:
    if not isinstance(given, str | None) or given not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {given!r}")
    return given


def count(name: str, given: Any) -> int:
    """A size, limit or number of things."""
    if not isinstance(given, int | np.integer) or isinstance(given, bool):
        raise TypeError(f"{name} must be an integer, got {given!r}")
    if given < 0:
        raise ValueError(f"{name} must not be negative, got {given}")
    return int(given)
