"""Output stages: immutable descriptions of what becomes of each sum."""

from __future__ import annotations

from typing import Any, ClassVar, cast

import numpy as np
import numpy.typing as npt

from lowgemm.model import devices
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.numbers import as_dtype, integers, is_bfloat16, one_of, reals
from lowgemm.model.problem import BFLOAT16, Array, DType, StageKind

ROUNDINGS = ("half_even", "half_away", "double", "single")
ACTIVATIONS = ("relu", "relu6", "gelu", "gelu_tanh", "silu")

_MAX_EXPONENT = 31
_FLOATS = (np.float32, np.float16)


class Frozen:
    """An immutable value that prints and pickles as the arguments of its constructor."""

    _fields: ClassVar[tuple[str, ...]]

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        shown = {
            name: x[()] if isinstance(x, np.ndarray) else x
            for name, x in self.__getstate__().items()
        }
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in shown.items())})"


def _own(values: Any, dtype: npt.DTypeLike) -> Any:
    if devices.on_gpu(values):
        return values
    copy = np.array(values, dtype, order="C")
    copy.flags.writeable = False
    return copy


def _int32(name: str, values: npt.ArrayLike, low: int = -(2**31), high: int = 2**31 - 1) -> Array:
    whole = integers(name, values)
    outside = whole[(whole < low) | (whole > high)]
    if outside.size:
        raise ValueError(f"{name} must lie in {low}..{high}, got {outside.flat[0]}")
    return cast(Array, _own(whole, np.int32))


def _scales(name: str, values: Any) -> Any:
    """float32. Those on a GPU are copied there and not checked, which would mean waiting for it."""
    if devices.is_cupy(values):
        return values.astype(np.float32)
    if devices.on_gpu(values):
        return values.detach().float().clone()
    return _float32(name, reals(name, values))


def _float32(name: str, values: Array) -> Array:
    with np.errstate(over="ignore"):
        narrow: Array = _own(values, np.float32)
    if not np.isfinite(narrow).all():
        raise ValueError(f"{name} must fit float32, got {values[~np.isfinite(narrow)].flat[0]}")
    return narrow


def is_flat(values: Any) -> bool:
    """Whether it is a list of several values, which broadcasts along the columns."""
    return values is not None and values.ndim == 1 and len(values) > 1


class Multiplier(Frozen):
    """A fixed-point scale, worth `q * 2**(exponent - 31)`. Both may be arrays."""

    __module__ = "lowgemm"
    _fields = ("q", "exponent")
    q: Array
    exponent: Array

    def __init__(self, q: npt.ArrayLike, exponent: npt.ArrayLike) -> None:
        self._set(q=_int32("q", q))
        self._set(exponent=_int32("exponent", exponent, -_MAX_EXPONENT, _MAX_EXPONENT))
        try:
            np.broadcast_shapes(self.q.shape, self.exponent.shape)
        except ValueError:
            shapes = f"q of shape {self.q.shape} and exponent of shape {self.exponent.shape}"
            raise ValueError(f"{shapes} do not broadcast together") from None

    @classmethod
    @standard_floats()
    def from_scale(cls, scale: npt.ArrayLike) -> Multiplier:
        """As TFLite converts: `q` has 31 significant bits, and a scale under 2**-32 becomes 0.

        One of 2**31 or more becomes the largest multiplier, which saturates just the same.
        """
        fraction, exponent = np.frexp(reals("scale", scale))
        q = np.floor(abs(fraction) * 2**31 + 0.5)
        q, exponent = np.where(q == 2**31, 2**30, q), exponent + (q == 2**31)
        q = np.where(exponent > _MAX_EXPONENT, 2**31 - 1, q) * np.sign(fraction)
        kept = exponent >= -_MAX_EXPONENT
        return cls(q * kept, np.minimum(exponent, _MAX_EXPONENT) * kept)

    @property
    def value(self) -> Array:
        """The exact worth, in float64."""
        return np.asarray(np.ldexp(self.q.astype(np.float64), self.exponent - 31))


class Stage(Frozen):
    """`_native` is what the native entry reads: a key, and then an array for each parameter.

    Stages with equal keys run the same code, and are refused for the same operands.
    """

    dtype: DType | None
    kind: StageKind
    _native: tuple[Any, ...]

    def _lower(self, name: str, variant: str | None, **parameters: Array | None) -> None:
        given = {key: values for key, values in parameters.items() if values is not None}
        kind = StageKind(name, self.dtype, variant, tuple(given))
        key = (*kind, "flat") if is_flat(given.get("row_scale")) else kind
        self._set(kind=kind, _native=(key, *(_own(x, x.dtype) for x in given.values())))

    @property
    def parameters(self) -> dict[str, Array]:
        return dict(zip(self.kind.parameters, self._native[1:], strict=True))


class Requantize(Stage):
    """Scale each sum, round it, add `zero`, clamp it and saturate it to `dtype`.

    `scale` is real or a `Multiplier`; it and `zero` broadcast against the result. `rounding` is
    "half_even" (onnxruntime, PyTorch, LiteRT by default), "half_away", "double" (gemmlowp, Arm
    Compute Library) or "single". The arithmetic page says which of LiteRT's kernels has which.
    """

    __module__ = "lowgemm"
    _fields = ("scale", "zero", "dtype", "rounding", "clamp")
    scale: Array | Multiplier
    zero: Array
    dtype: DType
    rounding: str
    clamp: tuple[int, int] | None

    @standard_floats()
    def __init__(
        self,
        scale: npt.ArrayLike | Multiplier,
        *,
        zero: npt.ArrayLike = 0,
        dtype: npt.DTypeLike = np.int8,
        rounding: str = "half_even",
        clamp: tuple[int, int] | None = None,
    ) -> None:
        self._set(
            scale=scale
            if isinstance(scale, Multiplier)
            else _own(reals("scale", scale), np.float64),
            zero=_int32("zero", zero),
            dtype=as_dtype("Requantize's dtype", dtype, (np.int8, np.uint8, np.int16)),
            rounding=one_of("rounding", rounding, ROUNDINGS),
            clamp=None if clamp is None else _bounds(clamp),
        )
        # Kernels clamp before they add `zero`, and round small values in cheaper ways.
        small = bool((abs(self.zero.astype(np.int64)) < 2**21).all())
        exponent, bound_type = None, "f8"
        if rounding in ("double", "single"):
            fixed = scale if isinstance(scale, Multiplier) else Multiplier.from_scale(scale)
            factor, exponent, bound_type = fixed.q, fixed.exponent, "i8"
        else:
            factor = self.scale.value if isinstance(self.scale, Multiplier) else self.scale
        if rounding == "half_even":
            factor, bound_type = _float32("scale", factor), "f4" if small else "f8"
        info = np.iinfo(self.dtype)
        bounds = (min(max(x, info.min), info.max) for x in self.clamp or (info.min, info.max))
        low, high = (np.asarray(x - self.zero.astype(np.int64), bound_type) for x in bounds)
        zero = self.zero.astype(np.int32 if small else np.int64)
        self._lower(
            "requantize", rounding, scale=factor, exponent=exponent, zero=zero, low=low, high=high
        )


def _bounds(clamp: tuple[int, int]) -> tuple[int, int]:
    pair = integers("clamp", clamp)
    if pair.shape != (2,) or pair[0] > pair[1]:
        raise ValueError(f"clamp must be (low, high) with low <= high, got {clamp!r}")
    return int(pair[0]), int(pair[1])


class Dequantize(Stage):
    """`activation(float32(sum) * (row_scale * scale) + bias)`, in float32 arithmetic.

    `scale`, `row_scale` and `bias` broadcast against the result, so a scale for each row has the
    shape (..., M, 1). `activation` is "relu", "relu6", "gelu", "gelu_tanh" or "silu".
    `dtype` is float32, float16 or, for torch tensors, bfloat16.
    """

    __module__ = "lowgemm"
    _fields = ("scale", "row_scale", "bias", "activation", "dtype")
    scale: Array
    row_scale: Array | None
    bias: Array | None
    activation: str | None
    dtype: DType

    @standard_floats()
    def __init__(
        self,
        scale: npt.ArrayLike,
        *,
        row_scale: npt.ArrayLike | None = None,
        bias: npt.ArrayLike | None = None,
        activation: str | None = None,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        optional = {"row_scale": row_scale, "bias": bias}
        arrays = {"scale": _scales("scale", scale)} | {
            name: None if x is None else _scales(name, x) for name, x in optional.items()
        }
        self._set(
            **arrays,
            activation=one_of("activation", activation, (None, *ACTIVATIONS)),
            dtype=BFLOAT16
            if is_bfloat16(dtype)
            else as_dtype("Dequantize's dtype", dtype, _FLOATS),
        )
        self._lower("dequantize", activation, **arrays)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | ({"dtype": "bfloat16"} if self.dtype == BFLOAT16 else {})


class Blend(Stage):
    """`alpha * sum + beta * out + offset`, as BLAS and MKL-DNN have it.

    Integer sums are combined in float64, rounded once (ties to even) and saturated to int32.
    Float sums are combined in float32. With a `beta` of 0, `out` is not read. `offset` broadcasts
    against the result.
    """

    __module__ = "lowgemm"
    _fields = ("alpha", "beta", "offset")
    alpha: float
    beta: float
    offset: Array
    dtype = None

    @standard_floats()
    def __init__(self, alpha: float = 1.0, beta: float = 0.0, offset: npt.ArrayLike = 0) -> None:
        factors = {"alpha": reals("alpha", alpha), "beta": reals("beta", beta)}
        for name, factor in factors.items():
            if factor.ndim:
                raise ValueError(f"{name} must be one number, got shape {factor.shape}")
            _float32(name, factor)
        shift = reals("offset", offset)
        self._set(**{name: float(x) for name, x in factors.items()}, offset=_own(shift, np.float64))
        self._lower("blend", "with_beta" if self.beta else None, **factors, offset=shift)
