"""What the overflow check costs, as a multiple of the same call with `overflow="wrap"`."""

import functools

import numpy as np

import lowgemm as lg
from lowgemm.dispatch.tuning import measure

rng = np.random.default_rng(0)


def uniform(dtype, bound, m, k):
    return rng.integers(-bound, bound, (m, k), dtype), rng.integers(-bound, bound, (k, m), dtype)


def with_outliers(dtype, size, m):
    a, b = uniform(dtype, 100, m, m)
    a[0, 0] = b[1, 1] = size
    return a, b


CASES = {
    "2 x 2 int64 with 2**40": (with_outliers(np.int64, 2**40, 2), np.int64),
    "700 x 700 int64 up to 2**28": (uniform(np.int64, 2**28, 700, 700), np.int64),
    "500 x 500 int64 with 2**40": (with_outliers(np.int64, 2**40, 500), np.int64),
    "3000 x 256 int16 into int32": (uniform(np.int16, 4000, 3000, 256), np.int32),
    "1000 x 1000 int16 with 32767": (with_outliers(np.int16, 32767, 1000), np.int32),
    "200 x 140,000 int8": (uniform(np.int8, 128, 200, 140_000), np.int32),
    "500 x 500 int8 into int16": (uniform(np.int8, 20, 500, 500), np.int16),
}

if __name__ == "__main__":
    lg.set_num_threads(1)
    print(f"{'':32}{'new result':>24}{'into out':>24}")
    for name, ((a, b), dtype) in CASES.items():
        row = f"{name:32}"
        for options in ({"dtype": dtype}, {"out": np.empty((len(a), len(a)), dtype)}):
            call = functools.partial(lg.matmul, a, b, **options)
            checked, wrapped = measure([call, functools.partial(call, overflow="wrap")], 9)
            row += f"{1e6 * checked:14.1f} us {checked / wrapped:5.2f}x"
        print(row, flush=True)
