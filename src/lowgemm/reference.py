"""The slow, obvious NumPy definition of every result. Kernels are tested against it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.model import formats
from lowgemm.model.filter_weights import FilterWeights
from lowgemm.model.formats import BITS, I64, Array
from lowgemm.model.quantized import Quantized
from lowgemm.model.stages import Blend, Dequantize, Multiplier, Requantize, Stage
from lowgemm.model.weights import LEAST_ROW_RANGE, MOST_STRETCH, Weights, hadamard, levels
from lowgemm.model.windows import Convolution


def matmul(
    a: npt.ArrayLike,
    b: npt.ArrayLike,
    *,
    a_zero: npt.ArrayLike = 0,
    b_zero: npt.ArrayLike = 0,
    bias: npt.ArrayLike | None = None,
    output: Stage | None = None,
    dtype: npt.DTypeLike | None = None,
    overflow: str = "raise",
    previous: npt.ArrayLike = 0,
) -> Array:
    """What `lowgemm.matmul` must return, up to the rounding of float sums.

    `previous` is what `out` held, for a `Blend`. To accumulate, count it into `bias`.
    """
    a, b, bias = np.asarray(a), np.asarray(b), np.asarray(0 if bias is None else bias)
    types = [formats.find(x.dtype) or I64 for x in (a, b)]  # or Python's ints
    if types[0] == BITS:
        return differing_bits(a.view(np.uint8), b.view(np.uint8).T)
    default = formats.result_of(*types)
    if default.is_float:
        with np.errstate(all="ignore"):
            real = a.astype(np.float64) @ b.astype(np.float64) + bias.astype(np.float64)
            if isinstance(output, Dequantize):
                return apply(output, np.asarray(real))
            real = _blend(output, real, previous) if isinstance(output, Blend) else real
            return np.asarray(real).astype(dtype or default.dtype)
    a, b = (x.astype(np.int8) if t.is_sub_byte else x for x, t in zip((a, b), types, strict=True))
    total = exact_sum(a, b, a_zero, b_zero, bias)
    if output is None:
        return _narrow(total, default.dtype if dtype is None else dtype, overflow)
    return apply(output, _narrow(total, default.dtype, overflow), previous)


def conv2d(
    x: npt.ArrayLike,
    w: npt.ArrayLike,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    x_zero: npt.ArrayLike = 0,
    w_zero: npt.ArrayLike = 0,
    bias: npt.ArrayLike | None = None,
    **options: Any,
) -> Array:
    """What `lowgemm.conv2d` must return, up to the rounding of float sums."""
    x, w = np.asarray(x), np.asarray(w)
    sizes = Convolution.of(x.shape, w.shape, stride, padding, dilation, groups)
    is_float = formats.result_of(formats.of(x), formats.of(w)).is_float
    is_narrow = (
        max(x.itemsize, w.itemsize) <= 2
        and np.abs([*np.ravel(x_zero), *np.ravel(w_zero)]).max() < 2**20
    )
    exact: Any = np.float64 if is_float else np.int64 if is_narrow else object
    image = np.zeros((len(x), *sizes.padded, x.shape[3]), exact)
    (top, _), (left, _) = sizes.padding
    image[:, top : top + x.shape[1], left : left + x.shape[2]] = x.astype(exact) - np.asarray(
        x_zero, exact
    )
    filters = w.astype(exact) - np.asarray(w_zero, exact).reshape(-1, 1, 1, 1)

    total = np.zeros((*sizes.pixels, groups, len(w) // groups), exact)
    for i, j in np.ndindex(w.shape[1:3]):
        taps = image[
            :, i * sizes.dilation[0] :: sizes.stride[0], j * sizes.dilation[1] :: sizes.stride[1]
        ]
        rows = taps[:, : sizes.pixels[1], : sizes.pixels[2]].reshape(
            *sizes.pixels, groups, 1, w.shape[3]
        )
        columns = filters[:, i, j].reshape(groups, len(w) // groups, w.shape[3]).mT
        with np.errstate(all="ignore"):
            total += (rows @ columns)[..., 0, :]
    offsets = np.asarray(0 if bias is None else bias).astype(exact)
    total = total.reshape(*sizes.pixels, len(w)) + offsets
    nothing = np.empty((*sizes.pixels, 0), x.dtype), np.empty((0, len(w)), w.dtype)
    return matmul(*nothing, bias=total, **options)


def attention(
    q: npt.ArrayLike,
    k: npt.ArrayLike,
    v: npt.ArrayLike,
    *,
    mask: npt.ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """What `lowgemm.attention` must come close to, in float64."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    if q.ndim > 2:
        k, v = (
            x.repeat(q.shape[-3] // max(x.shape[-3], 1), -3) if x.ndim > 2 else x for x in (k, v)
        )
    scores = q @ k.mT * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    if mask is not None:
        mask = np.asarray(mask)
        scores = scores + (
            np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        )
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    with np.errstate(all="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
        return np.asarray(weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1))


def exact_sum(*arguments: npt.ArrayLike) -> Array:
    """(a - a_zero) @ (b - b_zero) + bias, in int64 where that is safe and else in Python ints."""
    arrays = [np.asarray(x) for x in arguments]
    a, b, a_zero, b_zero, bias = (
        max(-int(x.min(initial=0)), int(x.max(initial=0))) for x in arrays
    )
    largest = max(a + a_zero, 1) * max(b + b_zero, 1) * max(arrays[0].shape[-1], 1) + bias
    left, right, left_zero, right_zero, addend = (
        x.astype(np.int64 if largest < 2**63 else object) for x in arrays
    )
    return np.asarray((left - left_zero) @ (right - right_zero) + addend, left.dtype)


def _narrow(total: Array, dtype: Any, overflow: str) -> Array:
    info = np.iinfo(np.dtype(dtype))
    if overflow == "raise" and ((total < info.min) | (total > info.max)).any():
        raise OverflowError(f"the result does not fit {info.dtype}")
    if total.dtype == object:
        total = np.asarray(total % 2**64, object).astype(np.uint64)
    return total.astype(dtype)


def apply(stage: Stage, acc: Array, previous: npt.ArrayLike = 0) -> Array:
    """A stage's result for those sums."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if isinstance(stage, Requantize):
            return np.asarray(_requantize(stage, acc)).astype(stage.dtype)
        if isinstance(stage, Blend):
            rounded = np.rint(_blend(stage, acc.astype(np.float64), previous))
            return np.asarray(np.clip(rounded, -(2**31), 2**31 - 1)).astype(np.int32)
        assert isinstance(stage, Dequantize)
        return np.asarray(_dequantize(stage, acc)).astype(stage.dtype)


def _requantize(stage: Requantize, acc: Array) -> Any:
    scale = stage.scale
    if stage.rounding == "half_even":
        real = scale.value if isinstance(scale, Multiplier) else scale
        rounded = np.rint(acc.astype(np.float32) * real.astype(np.float32))
    elif stage.rounding == "half_away":
        product = acc * (scale.value if isinstance(scale, Multiplier) else scale)
        whole = np.trunc(product)
        rounded = whole + np.sign(product) * (abs(product - whole) >= 0.5)
    else:
        fixed = scale if isinstance(scale, Multiplier) else Multiplier.from_scale(scale)
        exact = np.int64 if acc.itemsize <= 4 else object
        x, q, e = (np.asarray(v).astype(exact) for v in (acc, fixed.q, fixed.exponent))
        x = np.array(x, ndmin=1)  # NumPy makes Python's numbers of scalar objects
        if stage.rounding == "single":
            rounded = _ties_up(x * q, 31 - e)
        else:  # the doubling high multiply of x * 2**max(e, 0), and then a rounding right shift
            high = _ties_up(x * q, 31 - e * (e > 0))
            rounded = np.sign(high) * _ties_up(abs(high), -e * (e < 0))
        rounded = rounded.reshape(np.broadcast_shapes(acc.shape, q.shape, e.shape))
    # float64 holds exactly every value that is not about to saturate.
    shifted = np.asarray(rounded).astype(np.float64) + stage.zero
    low, high = map(float, stage.clamp or (-np.inf, np.inf))
    clamped = np.clip(shifted, low, high)
    return np.clip(clamped, np.iinfo(stage.dtype).min, np.iinfo(stage.dtype).max)


def _ties_up(x: Array, bits: Array) -> Any:
    """x / 2**bits, to the nearest integer and ties toward +infinity."""
    return (x + 2**bits // 2) // 2**bits


def _blend(stage: Blend, acc: Array, previous: npt.ArrayLike) -> Any:
    kept = stage.beta * np.asarray(previous, np.float64) if stage.beta else 0
    return stage.alpha * acc + kept + stage.offset


def _dequantize(stage: Dequantize, acc: Array) -> Any:
    scale = stage.scale if stage.row_scale is None else stage.row_scale * stage.scale
    real = acc.astype(np.float32) * scale
    real = real if stage.bias is None else real + stage.bias
    return activate(stage.activation, real.astype(np.float64)).astype(np.float32)


def differing_bits(x: Array, y: Array) -> Array:
    """For each row of x and each row of y."""
    counts = [np.bitwise_count(row ^ y).sum(1) for row in x]
    return np.array(counts, np.int32).reshape(len(x), len(y))


def _scores(queries: Any, corpus: Any, metric: str) -> Array:
    if metric in ("hamming", "jaccard"):
        q, c = (np.unpackbits(x.view(np.uint8), 1).astype(np.int64) for x in (queries, corpus))
        either = q.sum(1)[:, None] + c.sum(1) - (both := q @ c.T)
        return np.asarray(either - both if metric == "hamming" else both / np.maximum(either, 1))
    q, c = map(_exact_values, (queries, corpus))
    scores, q_norms, c_norms = q @ c.T, (q * q).sum(1)[:, None], (c * c).sum(1)
    if metric == "cosine":
        inverse = [1 / np.sqrt(np.where(norms, norms, 1)) for norms in (q_norms, c_norms)]
        return np.asarray(scores * inverse[0] * inverse[1])
    return np.asarray(q_norms + c_norms - 2 * scores if metric == "l2" else scores)


def _exact_values(x: Any) -> Array:
    if isinstance(x, Quantized):
        return np.asarray((x.values.astype(np.float64) - x.spread(x.zero)) * x.spread(x.scale))
    return np.asarray(x).astype(np.float64 if formats.of(x).is_float else np.int64)


def topk(
    queries: Any, corpus: Any, k: int, metric: str = "dot", where: Array | None = None
) -> tuple[Array, Array]:
    """With floats or scales, up to the rounding of the scores."""
    scores = _scores(queries, corpus, metric)
    scores = scores.astype(np.float32 if scores.dtype == np.float64 else np.int32)
    allowed = np.arange(scores.shape[1]) if where is None else np.flatnonzero(where)
    sign = np.float64(1 if metric in ("l2", "hamming") else -1)
    indices = allowed[np.argsort(sign * scores[:, allowed], 1, "stable")[:, :k]]
    return np.take_along_axis(scores, indices, 1), indices


def quantize_rows(weights: Weights, x: Array) -> tuple[Array, Array]:
    """A layer's rounded rows, and the scale of each: NaN for a row that is not finite."""
    x = x.astype(np.float32)
    # A row that is too large or small for float32 is scaled first, which changes only its scale.
    size = abs(x.astype(np.float64) * weights.balance).max(1, keepdims=True, initial=1e-300)
    gain = size.clip(2.0**-60, 2.0**60) / size
    rows = (x * gain * weights.balance).astype(np.float32)
    rows = hadamard(rows) if weights.rotated else rows
    largest = abs(rows).max(1, keepdims=True, initial=LEAST_ROW_RANGE)
    finite = np.where(np.isfinite(largest), largest, np.nan)
    scale = (finite / levels(weights.bits)).astype(np.float32)
    steps = np.nan_to_num(rows * (1 / scale))
    if not (weights.groups_inputs and steps.size):
        return np.rint(steps).astype(np.int8), scale / gain
    starts = np.arange(0, steps.shape[1], weights.group)
    room = 127 / np.maximum(np.maximum.reduceat(abs(steps), starts, 1), 127 / MOST_STRETCH)
    stretch = np.maximum(np.rint(room - 0.5), 1).repeat(weights.group, 1)[:, : steps.shape[1]]
    return np.rint(steps * stretch) / stretch.astype(np.float64), scale / gain


def linear(weights: Weights, x: Array) -> Array:
    """What `Linear` must return for a matrix, up to the rounding of its float32 sums."""
    with np.errstate(all="ignore"):
        codes, scale = quantize_rows(weights, x)
        sums = codes @ weights.steps().T.astype(np.float64)
        shift = x.astype(np.float64) @ weights.mean[:, None] * weights.centred
        real = sums * scale * weights.scale + shift + weights.bias
        return np.asarray(activate(weights.activation, real))


def conv_layer(weights: FilterWeights, x: Array) -> Array:
    """What `Conv2d` must return for finite images, up to the rounding of its float32 results."""
    form, x, axes = weights.form, x.astype(np.float32), (1, 2, 3)
    sizes = Convolution.trusting(x.shape, *form[:5])
    skips = form.shape[1:3] == (1, 1) and not sizes.is_padded  # only the pixels that it reads count
    seen = x[:, :: form.stride[0], :: form.stride[1]] if skips else x
    low, high = seen.min(axes, keepdims=True, initial=0), seen.max(axes, keepdims=True, initial=0)
    steps = np.float32(2 * form.levels)
    scale = np.maximum(high / steps - low / steps, np.float32(2.0**-126))
    codes = np.rint(x.clip(low, high) * (1 / scale)).astype(np.int16)
    options = {name: getattr(form, name) for name in ("stride", "padding", "dilation", "groups")}
    real = conv2d(codes, weights.codes, **options) * scale.astype(np.float64) * weights.scale
    return np.asarray(activate(form.activation, real + weights.bias))


def activate(name: str | None, x: Array) -> Any:
    match name:
        case "relu":
            return np.maximum(x, 0)
        case "relu6":
            return np.clip(x, 0, 6)
        case "gelu":
            return x * np.vectorize(math.erfc, "d")(-x / math.sqrt(2)) / 2
        case "gelu_tanh":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case "silu":
            return x / (1 + np.exp(-x))
    return x
