"""Checks of single arguments. Each error names the argument and shows the value."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowgemm.model import devices, formats
from lowgemm.model.formats import BOOL, I64, SUB_BYTE, Array, Format
from lowgemm.model.ranges import Range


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
        foreign = has_memory(values) and not isinstance(values, np.ndarray)
        array = _from_dlpack(values) if foreign else np.asarray(values)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as an array in host memory: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def has_memory(values: Any) -> bool:
    """Whether it is an array or a tensor. NumPy's scalars have DLPack too, but count as numbers."""
    return hasattr(values, "__dlpack__") and not isinstance(values, np.generic)


def _not_an_array(values: Any) -> str | None:
    """What is wrong with a container that NumPy would silently turn into objects or floats."""
    library, kind = type(values).__module__.partition(".")[0], type(values).__name__
    if library == "torch" and "sparse" in str(getattr(values, "layout", "")):
        return "is sparse, but lowgemm takes dense arrays; convert it with .to_dense()"
    if library == "torch" and "float" in str(dtype := getattr(values, "dtype", "")):
        return None if formats.find(dtype) else f"has type {dtype}; convert it with .float()"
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


def _from_dlpack(tensor: Any) -> Array:
    if not hasattr(tensor, "resolve_neg"):
        return np.from_dlpack(tensor)
    # Torch exports a tensor whose values are not in its memory as if they were.
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("the tensor has no data")
    torch, format = sys.modules["torch"], formats.find(tensor.dtype)
    tensor = (tensor if torch.is_grad_enabled() else tensor.detach()).resolve_neg()
    if format and not (format.in_numpy or tensor.requires_grad):
        bits = tensor.view(getattr(torch, f"uint{8 * format.itemsize}"))
        return np.from_dlpack(bits).view(format.dtype)
    return np.from_dlpack(tensor)


def integers(name: str, values: Any) -> Array:
    """Whole numbers as an integer array, or as one of Python ints where they pass 64 bits."""
    array = as_array(name, devices.to_host(values))
    if array.dtype.kind in "iu":
        return array
    if formats.find(array.dtype) in (BOOL, *SUB_BYTE):
        return array.astype(np.int8)
    # NumPy turns a list that mixes int64 with uint64 into floats, and so loses digits.
    exact = np.array(values if isinstance(values, list | tuple) else array, dtype=object)
    for item in exact.flat:
        if not isinstance(item, int | float | np.integer | np.floating):
            raise TypeError(f"{name} must hold whole numbers, got {reprlib.repr(item)}")
        if isinstance(item, float | np.floating) and not float(item).is_integer():
            raise ValueError(f"{name} must hold whole numbers, got {item}")
    whole = np.array([int(item) for item in exact.flat], dtype=object).reshape(exact.shape)
    return whole.astype(np.int64) if Range.of_values(whole).fits(I64) else whole


def finite_floats(name: str, values: Any) -> Array:
    """Finite numbers, copied only if they are not float32 or float64 already."""
    values = devices.to_host(values)
    is_tensor = hasattr(values, "detach") and values.is_floating_point()
    if is_tensor:  # NumPy cannot read one that is a parameter, or bfloat16
        values = values.detach() if values.element_size() > 2 else values.detach().float()
    array = as_array(name, values)
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(np.float32)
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


def as_format(name: str, given: Any, allowed: Sequence[Format] = ()) -> Format:
    """From anything that NumPy or torch takes as a type."""
    format = formats.BY_NAME.get(str(given).removeprefix("torch."))
    if format is None:
        try:
            format = formats.find(given := np.dtype(given))
        except (TypeError, ValueError, SyntaxError):
            raise TypeError(f"{name} must be a NumPy type, got {given!r}") from None
    if allowed and format not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, got {given}")
    if format is None:
        raise TypeError(f"{name} has type {given}, which lowgemm does not have")
    return format


def one_of[Choice](name: str, given: Choice, allowed: Sequence[Choice]) -> Choice:
    if not isinstance(given, str | None) or given not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {given!r}")
    return given


def width(given: Any, allowed: Sequence[int]) -> int:
    """An argument `bits`."""
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or given not in allowed:
        *others, last = map(str, allowed)
        names = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"bits must be {names}, got {reprlib.repr(given)}")
    return int(given)


def count(name: str, given: Any) -> int:
    """A size, limit or number of things."""
    if not isinstance(given, int | np.integer) or isinstance(given, bool):
        raise TypeError(f"{name} must be an integer, got {given!r}")
    if given < 0:
        raise ValueError(f"{name} must not be negative, got {given}")
    return int(given)
