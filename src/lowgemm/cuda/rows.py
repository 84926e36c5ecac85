"""A linear layer's conditioning and row quantization, as `reference.quantize_rows` defines them."""

import triton
import triton.language as tl

from lowgemm.model import weights

_STAGES = tl.constexpr(weights.HADAMARD.bit_length() - 1)
_LEAST_RANGE = tl.constexpr(weights.LEAST_ROW_RANGE)
_GAIN = tl.constexpr(2.0**64)  # brings a row from either end of float32's range well inside it


@triton.jit
def _butterflies(block, ks, depth, distance: tl.constexpr, BK: tl.constexpr):
    pairs = tl.reshape(block, (BK // (2 * distance), 2, distance))
    low, high = tl.split(tl.permute(pairs, (0, 2, 1)))
    mixed = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (BK,))
    # Smaller blocks come last, and stop at their own size.
    return tl.where(ks < depth - depth % (2 * distance), mixed, block)


@triton.jit
def _load(row, across, ks, depth):
    return tl.load(row + ks.to(tl.int64) * across, ks < depth, 0).to(tl.float32)


@triton.jit
def _gain(row, across, depth, safe_size, BK: tl.constexpr):
    """What to multiply a row by, so that float32 neither overflows nor runs out of digits."""
    largest = tl.zeros((BK,), tl.float32)
    for step in range(tl.cdiv(depth, BK)):
        values = _load(row, across, step * BK + tl.arange(0, BK), depth)
        largest = tl.maximum(largest, tl.abs(values))
    size = tl.max(largest, 0)
    return tl.where(size > safe_size, 1 / _GAIN, tl.where(size < 1 / _GAIN, _GAIN, 1.0))


@triton.jit
def _conditioned(values, balance, ks, depth, rotated: tl.constexpr, BK: tl.constexpr):
    block = values * tl.load(balance + ks, ks < depth, 0)
    if rotated:
        for bit in tl.static_range(_STAGES):
            block = _butterflies(block, ks, depth, 1 << bit, BK)
    return block


@triton.jit
def quantize_rows(
    x, down, across, depth, balance, mean, safe_size, to, to_stride, row_scale, shift, unit,
    rotated: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One program for each row. It conditions the row twice, which costs less than storing it."""
    number = tl.program_id(0).to(tl.int64)
    row = x + number * down
    gain = _gain(row, across, depth, tl.load(safe_size), BK)
    tl.store(unit + number, tl.div_rn(1.0, gain))
    # Compared as integers, a NaN is greater than any number.
    largest, shifts = tl.zeros((BK,), tl.int32), tl.zeros((BK,), tl.float32)
    for step in range(tl.cdiv(depth, BK)):
        ks = step * BK + tl.arange(0, BK)
        values = _load(row, across, ks, depth) * gain
        block = _conditioned(values, balance, ks, depth, rotated, BK)
        largest = tl.maximum(largest, block.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        shifts += values * tl.load(mean + ks, ks < depth, 0)
    bits = tl.max(largest, 0)
    least = tl.full((), _LEAST_RANGE, tl.float32)
    scale = tl.div_rn(tl.maximum(bits.to(tl.float32, bitcast=True), least), 127.0)
    tl.store(row_scale + number, tl.where(bits < 0x7F800000, scale, float("nan")))
    tl.store(shift + number, tl.sum(shifts, 0))
    inverse = tl.div_rn(1.0, scale)
    for step in range(tl.cdiv(depth, BK)):
        ks = step * BK + tl.arange(0, BK)
        block = _conditioned(_load(row, across, ks, depth) * gain, balance, ks, depth, rotated, BK)
        rounded = block * inverse + 12582912.0  # which leaves the integer in the low bits
        whole = rounded.to(tl.int32, bitcast=True)
        tl.store(to + number * to_stride + ks, whole.to(tl.int8), ks < depth)
