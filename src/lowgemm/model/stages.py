"""Output stages: immutable descriptions of what becomes of each sum."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import numpy.typing as npt

from lowgemm.model import devices
from lowgemm.model.arguments import as_format, integers, one_of, reals
from lowgemm.model.epilogue import STORE, STRIDED, Operation, Source
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import BF16, F16, F32, F64, I8, I16, I32, I64, U8, Array, DType, Format
from lowgemm.model.geometry import Slot
from lowgemm.model.ranges import Range

ROUNDINGS = ("half_even", "half_away", "double", "single")
ACTIVATIONS = ("relu", "relu6", "gelu", "gelu_tanh", "silu")

_MAX_EXPONENT = 31
_new_keys = itertools.count(1)


class Frozen:
    """An immutable value that prints and pickles as the arguments of its constructor."""

    _fields: ClassVar[tuple[str, ...]] = ()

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


@functools.lru_cache(maxsize=1024)
def _numbered(
    operations: tuple[Operation, ...], names: tuple[str, ...], *rest: Any
) -> tuple[tuple[Operation, ...], int]:
    """With slots in place of names, less any that is absent; and a key for those and the `rest`."""
    slots = {"out": Slot.OUT} | {name: slot for slot, name in enumerate(names, Slot.PARAMETERS)}
    found = [(x, tuple(slots[n] for n in x.operands if n in slots)) for x in operations]
    kept = tuple(x._replace(operands=given) for x, given in found if given or not x.operands)
    return kept, next(_new_keys)


class Stage(Frozen):
    """Operations on each sum, and the arrays that they name. The engine composes its own too.

    `format` is that of the result, if the stage decides it. A `source` other than the default
    comes with `for_source`, an array in the layout that the source reads.
    """

    format: Format | None
    source: Source
    for_source: Any
    parameters: dict[str, Any]
    # For the native entry: a key, `for_source`, and then the parameters. Stages with equal keys run
    # the same code, and are refused for the same operands.
    _native: tuple[Any, ...]
    _operations: tuple[Operation, ...]

    def __init__(
        self,
        operations: Sequence[Operation],
        format: Format | None = None,
        source: Source = STRIDED,
        for_source: Array | None = None,
        **parameters: Any,
    ) -> None:
        given = {name: values for name, values in parameters.items() if values is not None}
        checked = type(self).__name__, is_flat(given.get("row_scale"))
        numbered, key = _numbered(tuple(operations), tuple(given), format, source, checked)
        self._set(format=format, source=source, parameters=given, _operations=numbered)
        self._set(for_source=for_source, _native=(key, for_source, *given.values()))

    def with_parameters(self, change: Callable[[Any], Any]) -> Stage:
        """The same operations, on what `change` makes of each array."""
        arrays = {n: change(x) for n, x in self.parameters.items()}
        stage = object.__new__(type(self))
        stage._set(**vars(self) | {"parameters": arrays})
        stage._set(_native=(*self._native[:2], *arrays.values()))
        return stage

    def operations(self, on_floats: bool) -> tuple[Operation, ...]:
        return self._operations

    def result(self, on_floats: bool) -> Format | None:
        return self.format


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
        format = as_format("Requantize's dtype", dtype, (I8, U8, I16))
        if not isinstance(scale, Multiplier):
            scale = _own(reals("scale", scale), np.float64)
        self._set(scale=scale, zero=_int32("zero", zero), dtype=format.dtype)
        self._set(rounding=one_of("rounding", rounding, ROUNDINGS))
        self._set(clamp=None if clamp is None else _bounds(clamp))

        # Kernels clamp before they add `zero`, and round small values in cheaper ways.
        whole = I32 if Range.of_values(self.zero).magnitude < 2**21 else I64
        if rounding in ("double", "single"):
            fixed = scale if isinstance(scale, Multiplier) else Multiplier.from_scale(scale)
            factors, bounds = {"scale": fixed.q, "exponent": fixed.exponent}, I64
            scaling = [Operation("fixed_point", (*factors, "low", "high"), rounding)]
        else:
            real = scale.value if isinstance(scale, Multiplier) else scale
            even = rounding == "half_even"
            factors = {"scale": _float32("scale", real) if even else _own(real, np.float64)}
            bounds = F32 if even and whole == I32 else F64
            is_mild = (
                abs(real).max(initial=0) < 0.99 and Range.of_values(self.zero).magnitude < 2**14
            )
            hint = None
            if is_mild and format.bits == 8:
                hint = "clamped bytes" if self.clamp else "bytes"
            scaling = [
                Operation("convert", option=F32 if even else F64),
                Operation("multiply", ("scale",)),
                Operation("convert", option=bounds),
                Operation("round_even" if even else "clamp", ("low", "high"), hint),
                *[Operation("round_away", option=whole)] * (not even),
            ]
        room = Range.of_format(format)
        ends = (min(max(x, room.low), room.high) for x in self.clamp or room)
        low, high = (_own(x - self.zero.astype(np.int64), bounds.dtype) for x in ends)
        # Narrowing first leaves fewer vectors to add to, and the sum wraps into range.
        adding = [Operation("convert", option=format), Operation("add", ("zero",)), STORE]
        arrays: dict[str, Any] = {**factors, "zero": self.zero, "low": low, "high": high}
        super().__init__(scaling + adding, format, **arrays)


def _bounds(clamp: tuple[int, int]) -> tuple[int, int]:
    pair = integers("clamp", clamp)
    if pair.shape != (2,) or pair[0] > pair[1]:
        raise ValueError(f"clamp must be (low, high) with low <= high, got {clamp!r}")
    return int(pair[0]), int(pair[1])


class Dequantize(Stage):
    """`activation(float32(sum) * (row_scale * scale) + bias)`, in float32 arithmetic.

    `scale`, `row_scale` and `bias` broadcast against the result, so a scale for each row has the
    shape (..., M, 1). `activation` is "relu", "relu6", "gelu", "gelu_tanh" or "silu".
    `dtype` is float32, float16 or bfloat16.
    """

    __module__ = "lowgemm"
    _fields = ("scale", "row_scale", "bias", "activation", "dtype")
    scale: Array
    row_scale: Array | None
    bias: Array | None
    activation: str | None
    dtype: DType | str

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
        format = as_format("Dequantize's dtype", dtype, (F32, F16, BF16))
        optional = {"row_scale": row_scale, "bias": bias}
        arrays: dict[str, Any] = {"scale": _scales("scale", scale)} | {
            name: None if x is None else _scales(name, x) for name, x in optional.items()
        }
        self._set(**arrays, activation=one_of("activation", activation, (None, *ACTIVATIONS)))
        self._set(dtype=format.dtype if format.in_numpy else format.name)
        scaling = [Operation("convert", option=F32), Operation("multiply", ("row_scale", "scale"))]
        adding = Operation("add", ("bias",))
        super().__init__([*scaling, adding, *activating(activation), STORE], format, **arrays)


def activating(name: str | None) -> list[Operation]:
    return [Operation("activation", option=name)] if name else []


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
        shift = _own(reals("offset", offset), np.float64)
        self._set(**{name: float(x) for name, x in factors.items()}, offset=shift)
        terms = [("out", "beta")] * bool(self.beta) + [("offset",)]
        blending = [Operation("multiply", ("alpha",)), *(Operation("add", x) for x in terms)]
        arrays: dict[str, Any] = {name: _own(x, np.float64) for name, x in factors.items()}
        super().__init__(blending, **arrays, offset=shift)

    def operations(self, on_floats: bool) -> tuple[Operation, ...]:
        if on_floats:
            return (*self._operations, STORE)
        return (Operation("convert", option=F64), *self._operations, Operation("saturate"), STORE)

    def result(self, on_floats: bool) -> Format | None:
        return None if on_floats else I32
