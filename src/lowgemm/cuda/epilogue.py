"""From sums to results, on the GPU. `reference.py` defines what each stage must give.

An array arrives as (pointer, batch strides, row stride, column stride), and a place as (batch
indices, rows, columns, mask, M, N). A parameter, such as a scale or a zero point, is one of:

- (), if it is absent;
- (integer,), for one number. A real number is the bits of its float64, since Triton would narrow a
  Python float to float32;
- an array with each of its last two strides as (stride,), or as () if it is constant that way.

None is not used, because Triton up to version 3.6 cannot inspect a tuple that holds it.
"""

import triton
import triton.language as tl


@triton.jit
def batch_indices(number, shape):
    indices = ()
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        indices = (number % shape[axis],) + indices  # noqa: RUF005  (Triton has no unpacking)
        number //= shape[axis]
    return indices


@triton.jit
def matrix(array, indices):
    first = array[0]
    for axis in tl.static_range(len(indices)):
        first += indices[axis] * array[1][axis]
    return first


@triton.jit
def address(array, place):
    return matrix(array, place[0]) + place[1][:, None] * array[2] + place[2][None, :] * array[3]


@triton.jit
def read(array, place, dtype: tl.constexpr):
    if len(array) == 0:
        return tl.full((), 0, dtype)
    elif len(array) == 1:
        number = tl.cast(array[0], tl.int64)
        if dtype == tl.float32 or dtype == tl.float64:
            return number.to(tl.float64, bitcast=True).to(dtype)
        else:
            return number.to(dtype)
    elif len(array[2]) == 0:  # the same in every row, so one row is loaded
        first = matrix(array, place[0]) + place[2] * array[3][0]
        return tl.load(first, place[2] < place[5], 0).to(dtype)[None, :]
    elif len(array[3]) == 0:
        first = matrix(array, place[0]) + place[1] * array[2][0]
        return tl.load(first, place[1] < place[4], 0).to(dtype)[:, None]
    else:
        whole = (array[0], array[1], array[2][0], array[3][0])
        return tl.load(address(whole, place), place[3], 0).to(dtype)


@triton.jit
def _nearest_even(x):
    """Adding 1.5 * 2**52 rounds, and leaves the integer in the low bits."""
    magic = tl.full((), 6755399441055744.0, tl.float64)
    return (x.to(tl.float64) + magic).to(tl.int64, bitcast=True) - magic.to(tl.int64, bitcast=True)


@triton.jit
def _ties_up(x, bits):
    return (x + ((tl.full((), 1, tl.int64) << bits) >> 1)) >> bits


@triton.jit
def _requantize(acc, given, place, rounding: tl.constexpr, small: tl.constexpr):
    """`given` is scale, exponent, zero, low and high. `small` says that the bounds are float32."""
    if rounding == "half_even" or rounding == "half_away":
        kind: tl.constexpr = tl.float32 if rounding == "half_even" else tl.float64
        real = acc.to(kind) * read(given[0], place, kind)
        if not small:
            real = real.to(tl.float64)
        real = tl.maximum(real, read(given[3], place, real.dtype))
        real = tl.minimum(real, read(given[4], place, real.dtype))
        if small:  # the cheaper constant, 1.5 * 2**23, will do
            whole = (real + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        elif rounding == "half_even":
            whole = _nearest_even(real)
        else:
            half = tl.full((), 0.49999999999999994, tl.float64)
            whole = (real + tl.where(real < 0, -half, half)).to(tl.int64)
    else:
        product, exponent = (
            acc.to(tl.int64) * read(given[0], place, tl.int64),
            read(given[1], place, tl.int64),
        )
        if rounding == "single":
            whole = _ties_up(product, 31 - exponent)
        else:
            whole = _ties_up(product, 31 - tl.maximum(exponent, 0))
            whole = tl.maximum(tl.minimum(whole, 2147483647), -2147483648)
            magnitude = _ties_up(tl.abs(whole), tl.maximum(-exponent, 0))
            whole = tl.where(whole < 0, -magnitude, magnitude)
        whole = tl.maximum(whole, read(given[3], place, tl.int64))
        whole = tl.minimum(whole, read(given[4], place, tl.int64))
    return whole + read(given[2], place, whole.dtype)


@triton.jit
def _dequantize(acc, given, place, activation: tl.constexpr):
    """`given` is scale, row scale, a linear layer's shift, `centred` and unit, and bias."""
    scale = read(given[0], place, tl.float32)
    if len(given[1]) > 0:
        scale = read(given[1], place, tl.float32) * scale
    x = acc.to(tl.float32) * scale
    if len(given[2]) > 0:
        x += read(given[2], place, tl.float32) * read(given[3], place, tl.float32)
        x *= read(given[4], place, tl.float32)
    if len(given[5]) > 0:
        x += read(given[5], place, tl.float32)
    if activation == "relu" or activation == "relu6":
        x = tl.where(x < 0, 0.0, x)  # unlike `maximum`, this keeps a NaN
    if activation == "relu6":
        x = tl.where(x > 6, 6.0, x)
    elif activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif activation == "silu":
        x *= tl.sigmoid(x)
    return x


@triton.jit
def finish(
    total, place, out, bias, given,
    stage: tl.constexpr, variant: tl.constexpr, accumulate: tl.constexpr, small: tl.constexpr,
):  # fmt: skip
    """`given` holds the stage's parameters, and `small` is for `_requantize`."""
    if len(bias) > 0:
        total += read(bias, place, total.dtype)
    if accumulate:
        total += tl.load(address(out, place), place[3], 0).to(total.dtype)
    if stage == "requantize":
        result = _requantize(total, given, place, variant, small)
    elif stage == "dequantize":
        result = _dequantize(total, given, place, variant)
    elif stage == "blend":  # `given` is alpha, beta and offset
        real = total.to(tl.float64) * read(given[0], place, tl.float64)
        if variant == "with_beta":
            real += tl.load(address(out, place), place[3], 0).to(tl.float64) * read(
                given[1], place, tl.float64
            )
        real += read(given[2], place, tl.float64)
        limit = tl.full((), 2147483647.0, tl.float64)
        result = _nearest_even(tl.minimum(tl.maximum(real, -limit - 1), limit))
    else:
        result = total
    tl.store(address(out, place), result.to(out[0].dtype.element_ty), place[3])
