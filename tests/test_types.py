"""The kernels for floats and for integers wider than a byte."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    LAYOUTS,
    check,
    kernels_of,
    natural_layouts,
    placed,
    run,
    seeded,
    supports,
    values,
)

import lowgemm as lg
from lowgemm import reference

# For each family: its widest operands, and options under which it may run.
FAMILIES = {
    "int16": (np.int16, {}),
    "int16wrap": (np.int16, {"dtype": np.int32, "overflow": "wrap"}),
    "int32": (np.int32, {"overflow": "wrap"}),
    "int64": (np.int64, {"overflow": "wrap"}),
}
INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64)

every_wide_kernel = pytest.mark.parametrize(
    "kernel", [kernel for family in FAMILIES for kernel in kernels_of(family)], ids=str
)
every_float_kernel = pytest.mark.parametrize("kernel", kernels_of("float32"), ids=str)


def random_cases(kernel, dtype, count):
    rng = seeded(kernel.name)
    drawn = rng.choice(LAYOUTS, (3, 2))  # each costs a compile
    for number in range(count):
        m, n, k = rng.integers(1, (15, 80, 80))
        layouts = drawn[number % 6 // 2] if number % 2 else natural_layouts(kernel)
        edge = rng.choice(["start", "end"])
        a = placed(values(rng, dtype, m, k), layouts[0], edge)
        b = placed(values(rng, dtype, k, n), layouts[1], edge)
        if supports(kernel, a, b, **FAMILIES.get(kernel.dot.name, (0, {}))[1]):
            yield a, b, edge


def assert_close(actual, a, b, **options):
    """Within the usual bound on a float32 sum, plus the result's own rounding."""
    expected = reference.matmul(a, b, dtype=np.float64, **options)
    size = reference.matmul(abs(a), abs(b), dtype=np.float64) + abs(expected) + 1
    bound = size * 2.0**-23 * (a.shape[-1] + 2) + abs(expected) * np.finfo(actual.dtype).eps
    assert actual.shape == expected.shape
    assert (abs(actual - expected) <= bound).all()


@every_wide_kernel
def test_wide_kernels_at_any_size_and_layout(kernel):
    dtype, options = FAMILIES[kernel.dot.name]
    for a, b, edge in random_cases(kernel, dtype, 40):
        out = placed(np.zeros((len(a), b.shape[1]), options.get("dtype", np.int64)), "rows", edge)
        check(kernel, a, b, out, **options)


@every_wide_kernel
def test_wide_kernels_on_deep_extremes_with_zero_points(kernel):
    (dtype, options), layouts = FAMILIES[kernel.dot.name], natural_layouts(kernel)
    info = np.iinfo(dtype)
    for x, y in itertools.product((info.min, info.max, -1), (info.min, info.max)):
        a, b = np.full((3, 9024), x, dtype), np.full((9024, 5), y, dtype)
        check(kernel, *map(placed, (a, b), layouts), **options)
    rng = seeded(kernel.name)
    a, b = map(placed, (values(rng, dtype, 9, 700), values(rng, dtype, 700, 70)), layouts)
    zeros = {"a_zero": values(rng, dtype, 9, 1), "b_zero": values(rng, dtype, 70)}
    check(kernel, a, b, **zeros, **options)


@pytest.mark.parametrize("a_type", INTEGERS)
def test_every_pair_of_integer_types_wraps_as_numpy_does(a_type):
    rng = seeded(str(a_type))
    for b_type, dtype in itertools.product(INTEGERS, (np.int16, np.int64)):
        a, b = values(rng, a_type, 5, 19), values(rng, b_type, 19, 21)
        expected = a.astype(dtype) @ b.astype(dtype)
        assert_array_equal(lg.matmul(a, b, dtype=dtype, overflow="wrap"), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_values_decide_the_kernel_on_every_call(dtype):
    rng = seeded(str(dtype))
    a, b = np.empty((2, 40, 40), dtype)
    for high, family in [(2**7, "int8"), (2**15, "int16"), (2**20, "int32"), (2**8, "int8")] * 2:
        a[...], b[...] = rng.integers(0, 100, (2, 40, 40))
        b[-1, -1] = high - 1
        assert lg.plan(a, b).kernel.dot.name == family
        assert_array_equal(lg.matmul(a, b), reference.matmul(a, b), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_scan_sees_every_element(layout):
    a = placed(np.ones((2, 5, 70), np.int64), layout)
    b = np.ones((70, 3), np.int8)
    for index in itertools.product((0, 1), (0, 2, 4), (0, 33, 69)):
        for outlier in (-129, 2**40):
            a[index] = outlier
            assert_array_equal(lg.matmul(a, b), a @ b)
        a[index] = 1


@pytest.mark.parametrize("layout", ["rows", "padded", "strided"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_scan_in_parts_sees_every_part(layout, threads):
    lg.set_num_threads(threads)
    a, b = placed(np.ones((401, 503), np.int64), layout), np.ones(503, np.int64)
    parts = -(-a.nbytes // (256 << 10))
    edges = [-(-a.size // n) * i + j for n in (parts, 9) for i in range(1, n) for j in (-1, 0)]
    for place, outlier in zip([0, *edges, a.size - 1], itertools.cycle([300, -1, 2**40])):
        a.flat[place] = outlier
        assert_array_equal(lg.matmul(a, b), a @ b)
        a.flat[place] = 1


def test_the_worked_example_of_int16_wrapping():
    x = np.full(3, 127, np.int8)
    assert lg.matmul(x, x, dtype=np.int16, overflow="wrap") == -17149


def test_results_at_the_limits_of_int64():
    big = np.array([[2**62, 2**62, -1]])
    assert lg.matmul(big, np.ones((3, 1), int)).item() == 2**63 - 1
    assert lg.matmul([2**62, -(2**62), 5], [2**62, 2**62, 7]) == 35
    with pytest.raises(OverflowError, match=r"9223372036854775808.*dtype=np\.uint64"):
        lg.matmul(big, [1, 1, 0])
    assert lg.matmul(big, [1, 1, 0], dtype=np.uint64).item() == 2**63
    with pytest.raises(OverflowError, match="no integer type"):
        lg.matmul(np.array([2**64 - 1], np.uint64), np.array([2], np.uint64))


def test_small_values_at_great_depth():
    a, b = np.full((2, 70001), 255), np.full((70001, 3), 255)
    assert lg.plan(a, b).kernel.dot.name == "int8"
    assert_array_equal(lg.matmul(a, b, bias=[1, 2, 3]), a @ b + [1, 2, 3])


@pytest.mark.parametrize(
    ("dtype", "bits", "itemsize"),
    [(np.int64, 7, 1), (np.int16, 15, 2), (np.uint16, 16, 4), (np.int64, 40, 8)],
)
def test_packed_integers_take_the_room_of_their_values(dtype, bits, itemsize):
    rng = seeded(bits)
    low = 0 if dtype is np.uint16 else -(2**bits)
    b = rng.integers(low, 2**bits, (2, 600, 77)).astype(dtype)
    packed = lg.pack(b)
    assert b.size * itemsize <= packed.nbytes < 1.1 * b.size * itemsize
    assert_array_equal(packed, b, strict=True)
    for a in (values(rng, np.int8, 7, 600), values(rng, np.uint8, 600).astype(np.int16) * 3):
        assert_array_equal(lg.matmul(a, packed, a_zero=3), (a.astype(int) - 3) @ b)
    assert lg.plan(b[:, :5, :1].repeat(600, 2), packed).problem.packed


@every_float_kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_float_kernels_at_any_size_and_layout(kernel, dtype):
    for a, b, edge in random_cases(kernel, dtype, 40):
        out = placed(np.full((len(a), b.shape[1]), np.nan, dtype), "rows", edge)
        assert_close(run(kernel, a, b, out), a, b)


@every_float_kernel
def test_float_bits_do_not_depend_on_threads_or_addresses(kernel):
    rng, layouts = seeded(kernel.name), natural_layouts(kernel)
    a, b, bias = (values(rng, np.float32, *shape) for shape in [(37, 2304), (2304, 400), (400,)])
    results = []
    for threads, edge in [(1, "start"), (2, "end"), (5, "end")]:
        lg.set_num_threads(threads)
        shifted = placed(np.vstack([b, b[:16]]), layouts[1], edge)[threads : threads + 2304]
        shifted[...] = b
        results.append(run(kernel, placed(a, layouts[0], edge), shifted, bias=bias))
    assert_close(results[0], a, b, bias=bias)
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[2], results[0])


@every_float_kernel
def test_nan_and_infinity_reach_their_own_row_and_column_only(kernel):
    a, b = np.ones((5, 37), np.float32), np.ones((37, 21), np.float32)
    a[1, 36], a[3, 0], b[36, 20], b[0, 2] = np.inf, np.nan, -np.inf, 0
    assert_array_equal(
        run(kernel, *map(placed, (a, b), natural_layouts(kernel))), reference.matmul(a, b)
    )


@pytest.mark.parametrize(
    "kernel", [k for k in kernels_of("float32") if k.method == "tiled"], ids=str
)
def test_every_float16_converts_exactly_both_ways(kernel):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    one = np.ones((1, 1), np.float32)
    assert_array_equal(run(kernel, one, halves), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.float32([65520, 1e30, np.inf, np.nan]))
    reals = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])[None]
    with np.errstate(over="ignore"):
        assert_array_equal(run(kernel, one, reals, dtype=np.float16), reals.astype(np.float16))


def test_float16_is_summed_in_float32():
    result = lg.matmul(np.float16([2048, 1, 1]), np.float16([1, 1, 1]))
    assert result == 2050
    assert result.dtype == np.float16


@pytest.mark.parametrize("types", list(itertools.product((np.float16, np.float32), repeat=2)))
def test_packed_and_batched_floats(types):
    a, b = values(seeded(), types[0], 3, 9, 700), values(seeded(1), types[1], 3, 700, 70)
    packed = lg.pack(b)
    assert lg.plan(a, packed).problem.packed
    assert_array_equal(packed, b, strict=True)
    result = lg.matmul(a, packed, bias=0.5)
    assert result.dtype == np.result_type(*types)
    assert_close(result, a, b, bias=0.5)


def test_float_accumulate_and_blend():
    a, b, c = (values(seeded(i), np.float32, 20, 20) for i in range(3))
    assert_close(lg.matmul(a, b, out=c.copy(), accumulate=True), a, b, bias=c)
    stage = lg.Blend(0.5, -2, offset=c[:, :1])
    assert_close(lg.matmul(a, b, out=c.copy(), output=stage), a, b, output=stage, previous=c)
    fresh = lg.matmul(a, b, out=np.full_like(c, np.nan), output=lg.Blend(2))
    assert_allclose(fresh, 2 * lg.matmul(a, b), atol=1e-4)
