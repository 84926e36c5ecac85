"""Every pairing of formats, and operands that are packed into fewer than 8 bits."""

import itertools

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    LAYOUTS,
    check,
    forbid_the_general_path,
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
from lowgemm.model.stages import ROUNDINGS

originals.module("ml_dtypes")

TINY = ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
FLOAT_KERNELS = [k for family in ("bfloat16", "float32", "float64") for k in kernels_of(family)]
PAIRS = {  # for each family of kernels
    "bfloat16": [("bfloat16", "bfloat16"), TINY[:2]],
    "float32": [("float32", "int8"), ("uint16", "float16"), TINY[1:]],
    "float64": [("float64", "float64"), ("int64", "float32")],
}
TILES = kernels_of("int8", ["tiled"])

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")


def small(rng, dtype, *shape):
    """Every format holds these, and their sums are exact in any order."""
    return rng.integers(0 if "uint" in dtype else -2, 2, shape).astype(np.int8).astype(dtype)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float8_e4m3fn", "float4_e2m1fn", "float32"),
        ("float8_e5m2", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float16", "float64", "float64"),
        ("float16", "int16", "float16"),
        ("bool", "bfloat16", "bfloat16"),
        ("float8_e4m3fn", "int4", "float32"),
        ("float16", "uint32", "float64"),
        ("int4", "uint2", "int32"),
        ("int2", "int16", "int64"),
    ],
)
def test_default_results(a, b, result):
    rng = seeded(a, b)
    x, y = small(rng, a, 2, 7, 33), small(rng, b, 33, 21)
    expected = (x.astype("f8") @ y.astype("f8")).astype(result)
    assert_same(lg.matmul(x, y), expected)
    assert_same(lg.matmul(y.T, x.mT), expected.mT)
    assert_same(lg.matmul(x, lg.pack(y)), expected)
    assert_same(reference.matmul(x, y), expected)


@pytest.mark.parametrize("kernel", FLOAT_KERNELS, ids=str)
def test_float_kernels_at_the_edges(kernel):
    rng = seeded(kernel.name)
    for types in PAIRS[kernel.dot.name]:
        for m, n, k in [(1, 1, 1), (3, 70, 33), (35, 17, 131), (9, 67, 2)]:
            layouts = natural_layouts(kernel) if k != 131 else rng.choice(LAYOUTS, 2)
            a, b = map(placed, map(small, (rng, rng), types, (m, k), (k, n)), layouts)
            if supports(kernel, a, b):
                assert_same(lg.matmul(a, b, kernel=kernel), reference.matmul(a, b))


@pytest.mark.parametrize("kernel", [k for k in FLOAT_KERNELS if "64" not in k.name], ids=str)
@pytest.mark.parametrize("dtype", TINY)
def test_every_code_of_a_tiny_float(kernel, dtype):
    """With NaN and infinity, and with the bytes that `ml_dtypes` reads but never writes."""
    codes, one = np.arange(256, dtype=np.uint8).view(dtype), np.ones((1, 1), dtype)
    expected = codes.astype(np.float32)
    assert_same(lg.matmul(one, placed(codes[None]), kernel=kernel)[0], expected)
    assert_same(lg.matmul(placed(codes[:, None]), one, kernel=kernel)[:, 0], expected)
    if kernel.method == "tiled":
        for rows in (one, one.repeat(9, 0)):
            assert_same(lg.matmul(rows, lg.pack(codes[None]), kernel=kernel)[-1], expected)


@pytest.mark.parametrize("kernel", kernels_of("bfloat16"), ids=str)
@pytest.mark.parametrize("k", [1, 37, 70])
def test_a_nan_stays_in_its_own_row_and_column_at_any_depth(kernel, k):
    a, b = np.ones((40, k), "bfloat16"), np.ones((k, 150), "bfloat16")
    a[1::3, 0], b[0, 64::64], b[0, 3] = np.nan, np.nan, np.inf
    a, b = map(placed, (a, b), natural_layouts(kernel))
    for right in (b, lg.pack(b)):
        assert_same(lg.matmul(a, right, kernel=kernel), reference.matmul(a, b))


def test_float64_is_summed_in_float64():
    rng = seeded()
    a, b, c = (values(rng, np.float64, *shape) for shape in ((90, 3000), (3000, 70), (90, 70)))
    assert_allclose(lg.matmul(a, b), a @ b, rtol=0, atol=1e-11)
    assert_allclose(lg.matmul(a, b, out=c.copy(), accumulate=True), a @ b + c, rtol=0, atol=1e-11)
    assert lg.matmul([[1.5]], [[2**40 + 1]]) == 1.5 * (2**40 + 1)
    x = np.float32([2**30, 1, -(2**30)])
    assert lg.matmul(x, np.ones(3, np.float32), dtype=np.float64) == 1


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int2", "bfloat16", "float8_e4m3fn"])
def test_float_rows_read_other_formats_where_they_are_packed(rows, dtype, monkeypatch):
    rng = seeded(rows, dtype)
    a, b = small(rng, "float32", rows, 203), small(rng, dtype, 203, 85)
    b[0, 0] = {"int8": -128, "uint8": 255}.get(dtype, 1)
    packed, stage = lg.pack(b), lg.Dequantize(values(rng, np.float32, 85), bias=0.5)
    expected = reference.matmul(a, b, output=stage)
    assert_array_equal(lg.matmul(a, packed, output=stage), expected)
    if str(lg.plan(a, packed).kernel.isa) != "neon":  # whose panels of bytes have another width
        forbid_the_general_path(monkeypatch)
    assert_array_equal(lg.matmul(a, packed, output=stage), expected)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_sub_byte_arrays_ignore_their_spare_bits(dtype):
    rng = seeded(dtype)
    narrow, wide = values(rng, np.uint8, 50, 77).view(dtype), values(rng, np.int8, 77, 50)
    for a, b in [(narrow, wide), (wide, narrow), (narrow[:2], wide), (narrow[:2], narrow.T)]:
        expected = reference.matmul(a.astype("i1"), b.astype("i1"), a_zero=1, b_zero=2)
        assert_same(lg.matmul(placed(a), placed(b), a_zero=1, b_zero=2), expected)


def test_tensors_of_float8():
    torch = originals.module("torch")
    a, b = torch.randint(-8, 9, (2, 20, 20)).float()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2) * 2:
        assert torch.equal(lg.matmul(a.to(dtype), b.to(dtype).T), a @ b.T)
    with pytest.raises(TypeError, match=r"float8_e4m3fnuz; convert it with \.float\(\)"):
        lg.matmul(a.to(torch.float8_e4m3fnuz), b)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("float8_e4m3fnuz", {}, r"type float8_e4m3fnuz.*astype\(np\.float32\)"),
        ("float8_e5m2", {"dtype": "float8_e5m2"}, "float8_e5m2, but a product of floats is"),
        ("float32", {"b_zero": 1}, "takes no zero points"),
        ("int4", {"dtype": "int4"}, "dtype has type int4"),
    ],
)
def test_what_is_not_taken_is_named(dtype, options, message):
    with pytest.raises(TypeError, match=message):
        lg.matmul(np.ones((2, 2), dtype), np.ones((2, 2), np.int8), **options)


@pytest.mark.parametrize(
    ("low", "high", "bits"),
    [(0, 1, 1), (-1, 0, 1), (-1, 1, 2), (0, 3, 2), (-8, 7, 4), (0, 15, 4), (-1, 8, 8)],
)
@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_pack_stores_the_fewest_bits(low, high, bits, dtype):
    rng = seeded(low, high)
    b = rng.integers(low, high + 1, (2, 1501, 125)).astype(dtype)
    packed = lg.pack(b)
    assert b.size * bits / 8 <= packed.nbytes < 1.1 * b.size * bits / 8
    assert_array_equal(packed, b, strict=True)
    for rows in (1, 30):
        a = values(rng, np.int8, rows, 1501)
        assert lg.plan(a, packed).problem.packed
        assert_array_equal(a @ packed, a.astype(int) @ b)


@pytest.mark.parametrize("kernel", TILES, ids=str)
@pytest.mark.parametrize(("low", "high"), [(0, 2), (-2, 2), (0, 16)])
def test_narrow_panels_at_the_edges(kernel, low, high):
    rng = seeded(kernel.name, high)
    for m, (n, k) in itertools.product((1, 2, 4, 13), [(9, 1), (70, 37), (131, 64), (20, 9003)]):
        a = placed(values(rng, np.uint8 if m % 2 else np.int8, m, k))
        b = lg.pack(rng.integers(low, high, (k, n), np.int8))
        check(kernel, a, b, **({"a_zero": 3, "b_zero": -1} if m == 2 else {}))


def test_the_overflow_check_reads_narrow_panels():
    a, b = np.full((30, 300), 100, np.int8), np.zeros((300, 40), np.int8)
    b[:46, 17] = 7
    assert lg.matmul(a, lg.pack(b), dtype=np.int16).max() == 32200
    b[299, 17] = 6
    with pytest.raises(OverflowError, match="reaches 32800"):
        lg.matmul(a, lg.pack(b), dtype=np.int16)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_stages_take_the_sums_of_16_by_8_bit_layers(rounding):
    a, b = np.full((3, 1024), 32767, np.int16), np.full((1024, 20), 127, np.int8)
    stage = lg.Requantize(2**-18, dtype=np.int16, rounding=rounding)
    assert (lg.matmul(a, b, output=stage) == 16256).all()
    rng = seeded(rounding)
    a, b = values(rng, np.int32, 9, 300), values(rng, np.int16, 300, 37)
    stage = lg.Requantize(rng.uniform(1e-9, 3e-9, 37), zero=5, dtype=np.int16, rounding=rounding)
    for left in (a, a >> 8, a >> 24):
        check_stage(left, b, stage)
    check_stage(a, b, lg.Dequantize(0.3))


def check_stage(a, b, stage):
    expected = reference.matmul(a, b, output=stage)
    assert_array_equal(run(lg.plan(a, b, output=stage).kernel, a, b, output=stage), expected)


@pytest.mark.parametrize(("group", "signed"), [(None, True), (32, False), (24, True)])
def test_a_layer_takes_two_bits_as_given(group, signed):
    rng = seeded(group)
    codes = rng.integers(0, 4, (70, 200)) - 2 * signed
    scale = rng.uniform(0.5, 2, (70, -(-200 // (group or 200))))
    given = lg.Quantized(codes.astype("int2" if signed else "uint2"), scale, 1, group=group)
    assert_is_used_as_given(given)
    assert lg.Linear(given).bits == (4 if group == 24 else 2)


def test_a_layer_takes_mxfp4_as_given():
    rng = seeded()
    codes = rng.integers(0, 16, (70, 192), np.uint8).view("float4_e2m1fn")
    scale = rng.integers(118, 130, (70, 6), np.uint8).view("float8_e8m0fnu")
    assert_is_used_as_given(lg.Quantized(codes, scale, group=32))


def assert_is_used_as_given(given):
    layer, weight = lg.Linear(given), given.dequantize()
    assert_array_equal(layer.dequantize(), weight)
    x = seeded().integers(-126, 127, (7, weight.shape[1])).astype(np.float32)
    x[:, 0] = 127  # so that quantizing changes nothing
    assert_allclose(layer(x), x @ weight.T, rtol=0, atol=1e-5 * abs(x @ weight.T).max())
    assert_array_equal(lg.Linear.from_state_dict(layer.state_dict())(x), layer(x))
