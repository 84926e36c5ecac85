"""Products that intervals cannot prove safe: the check in generated code, and deep sums."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import LAYOUTS, check, kernels_of, natural_layouts, placed, seeded, values

import lowgemm as lg
from lowgemm import reference


def within(rng, bound, dtype, *shape):
    return rng.integers(-bound * (np.dtype(dtype).kind == "i"), bound, shape).astype(dtype)


def outliers(rng, m, n, k, size):
    a, b = within(rng, 99, "i8", m, k), within(rng, 99, "i8", k, n)
    a[:, 0], b[1] = size, -size
    return a, b


def cancelling(rng, m, n, k, size):
    a, b = within(rng, 99, "i8", m, k), within(rng, 99, "i8", k, n)
    a[:, :2], b[0], b[1] = size, size, -size
    return a, b


def uniform(bound, *types):
    return lambda rng, m, n, k: (
        within(rng, bound, types[0], m, k),
        within(rng, bound, types[-1], k, n),
    )


# Operands whose sums fit the type, which their ranges do not show.
KINDS = {
    "bytes into int16": (uniform(20, "i1"), np.int16),
    "bytes into uint16": (uniform(20, "u1"), np.uint16),
    "words into int32": (uniform(3000, "i2"), np.int32),
    "unsigned words": (uniform(2100, "u2", "i2"), np.int32),
    "28 bits": (uniform(2**28, "i8"), np.int64),
    "unsigned 28 bits": (uniform(2**28 + 9, "u4"), np.uint64),
    "outliers": (lambda *sizes: outliers(*sizes, 2**50), np.int64),
    "outliers into int32": (lambda *sizes: outliers(*sizes, 2**20), np.int32),
    "cancelling": (lambda *sizes: cancelling(*sizes, 2**62), np.int64),
}


def twice(a, b, **options):
    """By Python's route, and then by the remembered launch."""
    first, second = (np.array(lg.matmul(a, b, **options)) for _ in range(2))
    assert_array_equal(first, second, strict=True)
    return second


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 2, 2), (70, 90, 210), (3, 300, 130)], ids=str)
def test_one_element_at_a_limit_decides(kind, shape):
    (make, dtype), rng, (m, n, _) = KINDS[kind], seeded(kind, shape), shape
    lg.set_num_threads(3)
    a, b = map(placed, make(rng, *shape))
    expected, info = reference.matmul(a, b, dtype=dtype), np.iinfo(dtype)
    out = placed(np.zeros((m, n), dtype))
    for right, options in itertools.product((b, lg.pack(b)), ({"dtype": dtype}, {"out": out})):
        assert_array_equal(twice(a, right, **options), expected, strict=True)

    place = tuple(rng.integers((m, n)))
    for limit, step in [(info.max, 1), (info.min, -1)]:
        gap = limit - int(expected[place])
        if abs(gap) + 1 >= 2**63:
            continue
        bias, wanted = np.zeros((m, n), np.int64), expected.copy()
        bias[place], wanted[place] = gap, limit
        for right in (b, lg.pack(b)):
            assert_array_equal(twice(a, right, bias=bias, out=out), wanted)
            bias[place] += step
            for options in ({"dtype": dtype}, {"out": out}):
                with pytest.raises(OverflowError, match=f"reaches {limit + step},"):
                    lg.matmul(a, right, bias=bias, **options)
            assert_array_equal(out, wanted)
            bias[place] -= step


@pytest.mark.parametrize(
    ("bits", "stored", "dtype"),
    [(6, "i1", "i2"), (13, "i2", "i4"), (29, "i8", "i8"), (13, "i4", "i4")],
)
def test_random_calls_raise_exactly_when_a_sum_does_not_fit(bits, stored, dtype):
    rng, outcomes = seeded(bits, stored), set()
    for layouts, stage in zip(rng.choice(LAYOUTS, (2, 3)), (None, lg.Dequantize(1)), strict=True):
        for _ in range(20):
            m, n, k = rng.integers((17, 17, 129), (25, 25, 257))
            bound = int(2**bits * rng.uniform(0.55, 1))
            a = placed(within(rng, bound, stored, 2, m, k), layouts[0])
            b = placed(within(rng, bound, stored, k, n), layouts[1])
            zeros = {"a_zero": within(rng, bound, stored, 2, m, 1), "b_zero": bound // 8}
            before = within(rng, 4**bits, dtype, 2, m, n)
            out = placed(before, layouts[2])
            options = {"bias": out, "output": stage} if stage else {"out": out, "accumulate": True}
            result = {"output": stage} if stage else {"dtype": dtype}
            try:
                expected = reference.matmul(a, b, **zeros, bias=before, **result)
            except OverflowError:
                outcomes.add("raised")
                with pytest.raises(OverflowError):
                    lg.matmul(a, b, **zeros, **options)
                assert_array_equal(out, before)
            else:
                outcomes.add("fitted")
                assert_array_equal(lg.matmul(a, b, **zeros, **options), expected)
    assert outcomes == {"raised", "fitted"}


def test_an_element_that_a_shortened_estimate_hides_is_found():
    """The low bits that the estimate drops are all set, so it falls short by all of its margin."""
    for depth in (1000, 1024):
        size = int((2**31 / depth) ** 0.5) | 15
        for value in (size - 16, size + 16):
            a, b = np.full((100, depth), value, np.int16), np.full((depth, 100), value, np.int16)
            out = np.zeros((100, 100), np.int32)
            if depth * value**2 < 2**31:
                assert (lg.matmul(a, b, out=out) == depth * value**2).all()
            else:
                with pytest.raises(OverflowError):
                    lg.matmul(a, b, out=out)
                assert not out.any()


@pytest.mark.parametrize("kernel", kernels_of("int8"), ids=str)
def test_deep_bytes_sum_into_int64(kernel):
    rng, layouts = seeded(kernel.name), natural_layouts(kernel)
    a, b = values(rng, np.int8, 3, 140_001), values(rng, np.uint8, 140_001, 19)
    a[0], b[:, 0] = -128, 255
    a, b = map(placed, (a, b), layouts)
    check(kernel, a, b, dtype=np.int64, a_zero=5, b_zero=b[0])
    check(kernel, a, b.view(np.int8), dtype=np.int64)


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_a_checked_product_into_a_memory_map_needs_no_copy_of_it(tmp_path):
    a, b = uniform(6000, "i2")(seeded(), 1500, 1500, 100)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.int32, (1500, 1500))
    assert peak_bytes(lambda: lg.matmul(a, b, out=out)) < out.nbytes / 20
    assert_array_equal(out, a.astype(float) @ b)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("depth", [40_000, 140_000])
def test_a_deep_packed_operand_stays_packed(dtype, depth):
    a, b = values(seeded(), np.int8, 2, depth), values(seeded(1), np.int8, depth, 16)
    packed, out = lg.pack(b), np.empty((2, 16), dtype)
    for options in ({"dtype": dtype}, {"out": out}):
        assert peak_bytes(lambda options=options: lg.matmul(a, packed, **options)) < b.nbytes / 9
        assert_array_equal(lg.matmul(a, packed, **options), a.astype(float) @ b)


def test_sums_deeper_than_a_kernel_takes_at_once():
    x = np.broadcast_to(np.uint8(255), 2**23 + 9)
    assert lg.matmul(x, lg.pack(x), dtype=np.int64) == len(x) * 255**2
    assert lg.matmul(x, x, a_zero=254, b_zero=254) == len(x)
    with pytest.raises(OverflowError, match=r"np\.int64"):
        lg.matmul(x, x)
