"""A quantized layer: uint8 in, int8 weights, uint8 out. It is checked, and timed beside NumPy."""

import timeit

import numpy as np

import lowgemm as lg
from lowgemm import reference

rng = np.random.default_rng(0)
x = rng.integers(0, 256, (128, 768), np.uint8)
weight = rng.integers(-128, 128, (768, 768), np.int8)
bias = rng.integers(-5000, 5000, 768, np.int32)
scale = np.float32(rng.uniform(1e-4, 3e-4, 768))

packed = lg.pack(weight)
layer = {"a_zero": 120, "bias": bias, "output": lg.Requantize(scale, zero=131, dtype=np.uint8)}


def with_numpy(dtype):
    converted = weight.astype(dtype)

    def run():
        sums = (x.astype(dtype) - 120) @ converted + bias.astype(dtype)
        return np.clip(np.rint(np.float32(sums) * scale) + 131, 0, 255).astype(np.uint8)

    return run


def seconds(call):
    return min(timeit.repeat(call, number=1, repeat=15))


result = lg.matmul(x, packed, **layer)
np.testing.assert_array_equal(result, reference.matmul(x, weight, **layer), strict=True)
print(f"A 128 x 768 x 768 quantized layer: all {result.size:,} bytes equal the reference.")
print(f"Kernel: {lg.plan(x, packed, **layer).kernel}, on up to {lg.get_num_threads()} threads\n")

ours = seconds(lambda: lg.matmul(x, packed, **layer))
print(f"{'lowgemm':16}{1e6 * ours:10.0f} us {2 * x.size * 768 / ours / 1e9:8.0f} GOP/s")
for dtype in (np.float32, np.int32):
    theirs = seconds(with_numpy(dtype))
    print(f"{'NumPy ' + dtype.__name__:16}{1e6 * theirs:10.0f} us {theirs / ours:8.1f}x as long")
