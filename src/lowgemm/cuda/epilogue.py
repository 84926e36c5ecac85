"""Each operation of `model/epilogue.py`, on the GPU. `reference.py` defines the results.

An array arrives as (pointer, batch strides, row stride, column stride), and a place as (batch
indices, rows, columns, mask, M, N). A parameter, such as a scale or a zero point, is one of:

- (), if it is absent;
- (integer,), for a zero point or bias that is one number;
- (low, high), for one number of a stage: each a `launches.Half` of its int64 or float64;
- an array with each of its last two strides as (stride,), or as () if it is constant that way.

Triton up to version 3.6 cannot inspect a tuple that holds None or a string. So None is not used,
and the operations arrive as one string of `name:option` words.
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
        return tl.cast(array[0], tl.int64).to(dtype)
    elif len(array) == 2:
        number = (array[0] >> 1) & 0xFFFFFFFF | (array[1] >> 1) << 32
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
    """Adding 1.5 * 2**23, or 1.5 * 2**52, rounds and leaves the integer in the low bits."""
    if x.dtype == tl.float32:
        whole = (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    else:
        magic = tl.full((), 6755399441055744.0, tl.float64)
        whole = (x + magic).to(tl.int64, bitcast=True) - magic.to(tl.int64, bitcast=True)
    return whole


@triton.jit
def _ties_up(x, bits):
    return (x + ((tl.full((), 1, tl.int64) << bits) >> 1)) >> bits


@triton.jit
def _fixed_point(x, given, place, rounding: tl.constexpr):
    product = x.to(tl.int64) * read(given[0], place, tl.int64)
    exponent = read(given[1], place, tl.int64)
    if rounding == "single":
        whole = _ties_up(product, 31 - exponent)
    else:
        whole = _ties_up(product, 31 - tl.maximum(exponent, 0))
        whole = tl.maximum(tl.minimum(whole, 2147483647), -2147483648)
        magnitude = _ties_up(tl.abs(whole), tl.maximum(-exponent, 0))
        whole = tl.where(whole < 0, -magnitude, magnitude)
    return _clamp(whole, given[2], given[3], place)


@triton.jit
def _clamp(x, low, high, place):
    return tl.minimum(tl.maximum(x, read(low, place, x.dtype)), read(high, place, x.dtype))


@triton.jit
def _product(given, place, dtype: tl.constexpr):
    product = read(given[0], place, dtype)
    for i in tl.static_range(1, len(given)):
        product = product * read(given[i], place, dtype)
    return product


@triton.jit
def _activate(x, activation: tl.constexpr):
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


@triton.constexpr_function
def _word(operations, number, part):
    return operations.split()[number].split(":")[part]


@triton.constexpr_function
def _type_named(name):
    return getattr(tl, name)


@triton.jit
def _operate(x, given, place, name: tl.constexpr, option: tl.constexpr):
    if name == "add":
        result = x + _product(given, place, x.dtype)
    elif name == "multiply":
        result = x * _product(given, place, x.dtype)
    elif name == "convert":
        result = x.to(_type_named(option))
    elif name == "clamp":
        result = _clamp(x, given[0], given[1], place)
    elif name == "round_even":
        result = _nearest_even(_clamp(x, given[0], given[1], place))
    elif name == "round_away":
        half = tl.full((), 0.49999999999999994, tl.float64)
        result = (x + tl.where(x < 0, -half, half)).to(tl.int64)
    elif name == "saturate":
        limit = tl.full((), 2147483647.0, tl.float64)
        result = _nearest_even(tl.minimum(tl.maximum(x, -limit - 1), limit))
    elif name == "fixed_point":
        result = _fixed_point(x, given, place, option)
    else:
        tl.static_assert(name == "activation")
        result = _activate(x, option)
    return result


@triton.jit
def finish(x, place, out, operands, operations: tl.constexpr):
    """`operands` has a tuple of parameters for each operation before the store."""
    for i in tl.static_range(len(operands)):
        x = _operate(x, operands[i], place, _word(operations, i, 0), _word(operations, i, 1))
    tl.store(address(out, place), x.to(out[0].dtype.element_ty), place[3])
