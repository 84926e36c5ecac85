"""The contract of `matmul` and `pack`, through the default choice of kernel."""

import copy
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import forbid_the_general_path, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.dispatch import registry

A, B = values(seeded("a"), np.int8, 6, 20), values(seeded("b"), np.int8, 20, 9)
PRODUCT = A.astype(np.int32) @ B

SHAPES = [
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 4, 5), (5,)),
    ((2, 1, 4, 5), (3, 5, 6)),
    ((1, 1, 4, 5), (5, 6)),
    ((3, 1, 5), (5, 6)),
    ((0, 5), (5, 3)),
    ((4, 5), (5, 0)),
    ((4, 0), (0, 3)),
    ((0,), (0,)),
    ((0, 4, 5), (1, 5, 3)),
    ((2, *[1] * 28, 2, 4, 5), (2, 5, 3)),
]


def twice(*args, **options):
    """The first call of a kind is planned in Python, and the second is remembered."""
    registry.launches.clear()
    first, second = (lg.matmul(*args, **options) for _ in range(2))
    assert_array_equal(first, second, strict=True)
    return second


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
@pytest.mark.parametrize("prepare", [np.asarray, lg.pack])
def test_shapes_follow_numpy(a_shape, b_shape, prepare):
    rng = seeded(a_shape, b_shape)
    a, b = values(rng, np.uint8, *a_shape), values(rng, np.int8, *b_shape)
    expected = np.matmul(a, b, dtype=np.int32)
    result = twice(a, prepare(b))
    assert type(result) is type(expected)
    assert_array_equal(result, expected, strict=True)

    a_zero = values(rng, np.int8, *a_shape[:-1], 1)
    b_zero = values(rng, np.int8, *b_shape[:-2], 1, *b_shape[-1:][: len(b_shape) - 1])
    options = {"a_zero": a_zero, "b_zero": b_zero, "bias": values(rng, np.int8, *expected.shape)}
    out = np.empty(expected.shape, np.int32)
    assert lg.matmul(a, prepare(b), **options, out=out) is out
    assert_array_equal(out, reference.matmul(a, b, **options))

    # Zero points too large for int64 take the slowest path, which has its own broadcasting.
    options["a_zero"] = a_zero.astype(object) + 2**70
    options["bias"] = -reference.exact_sum(a, b, options["a_zero"], b_zero, -7)
    assert_array_equal(lg.matmul(a, prepare(b), **options), np.full(expected.shape, 14) - 7)


def test_a_remembered_kind_of_call_runs_no_python(monkeypatch):
    stage, packed, out = lg.Requantize(np.full(9, 0.01)), lg.pack(B), np.zeros((6, 9), np.int32)
    calls = [
        lambda: lg.matmul(A, B),
        lambda: lg.matmul(A[:5, :19], B[:19]),  # another shape of the same size class
        lambda: lg.matmul(A, packed, a_zero=np.int8(3), bias=PRODUCT[0], output=stage),
        lambda: lg.matmul(A, B, out=out, dtype=np.int32, overflow="wrap", kernel="tiled"),
        lambda: lg.matmul(A.astype(int), B),
    ]
    expected = [calls[0](), reference.matmul(A[:5, :19], B[:19]), *(call() for call in calls[2:])]
    forbid_the_general_path(monkeypatch)
    for call, result in zip(calls, expected, strict=True):
        assert_array_equal(call(), result)


def test_a_remembered_call_rechecks_values_and_depth():
    bias, out = np.zeros(9, np.int32), np.zeros((6, 9), np.int32)
    lg.matmul(A, B, bias=bias, a_zero=1)
    lg.matmul(A, B, out=out, accumulate=True)
    bias[:] = out[:] = 2**31 - 1
    for options in ({"bias": bias, "a_zero": 1}, {"bias": bias * 0, "a_zero": 2**30}):
        with pytest.raises(OverflowError):
            lg.matmul(A, B, **options)
    with pytest.raises(OverflowError):
        lg.matmul(A, B, out=out, accumulate=True)
    assert (out == 2**31 - 1).all()

    x = np.full(140_000, -128, np.int8)
    assert lg.matmul(x[:20_000], x[:20_000]) == 20_000 * 2**14
    with pytest.raises(OverflowError, match="2293760000"):
        lg.matmul(x, x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_result_types(dtype):
    wrapped = PRODUCT.astype(dtype)
    assert_array_equal(twice(A, B, dtype=dtype, overflow="wrap"), wrapped, strict=True)
    bits = (A > 0, B > 0)
    assert_array_equal(twice(*bits, dtype=dtype), np.matmul(*bits, dtype=dtype), strict=True)
    if dtype is not np.int64:
        with pytest.raises(OverflowError, match=r"dtype=np\.int32"):
            lg.matmul(A, B, dtype=dtype)


def test_inputs_as_users_have_them(tmp_path):
    class Tensor:
        __dlpack__, __dlpack_device__ = A.__dlpack__, A.__dlpack_device__

    A.tofile(tmp_path / "a")
    mapped = np.memmap(tmp_path / "a", np.int8, "r", shape=A.shape)
    unaligned = np.frombuffer(b"." + A.astype(np.int32).tobytes(), np.int32, offset=1)
    for a in (
        mapped,
        A.tolist(),
        Tensor(),
        A.astype(">i2"),
        unaligned.reshape(A.shape),
        memoryview(A),
    ):
        result = twice(a, B)
        assert type(result) is np.ndarray
        assert_array_equal(result, PRODUCT)

    expected = reference.matmul(A, B, a_zero=3, bias=np.arange(9))
    for a_zero in (3.0, [3], np.uint64(3), np.full(A.shape, 3), np.full((6, 1), 3, ">i4")):
        assert_array_equal(twice(A, B, a_zero=a_zero, bias=range(9)), expected, strict=True)

    for out in (np.memmap(tmp_path / "c", np.int32, "w+", shape=(6, 9)), np.zeros((6, 9), ">i4")):
        assert lg.matmul(A, B, out=out) is out
        assert_array_equal(lg.matmul(A, B, out=out, accumulate=True), 2 * PRODUCT)


def test_out_may_overlap_any_input():
    x = values(seeded(), np.int8, 70, 70)
    expected = np.matmul(x, x.T, dtype=np.int8)
    lg.matmul(x, x.T, out=x.copy(), overflow="wrap")
    assert_array_equal(lg.matmul(x, x.T, out=x, overflow="wrap"), expected)

    out = PRODUCT.copy()
    assert_array_equal(
        lg.matmul(A, B, bias=out[0], out=out, accumulate=True), 2 * PRODUCT + PRODUCT[0]
    )

    row = np.zeros(9, np.int32)
    folded = np.lib.stride_tricks.as_strided(row, (6, 9), (0, 4))
    lg.matmul(A[[0] * 6], B, out=folded, accumulate=True)
    assert_array_equal(row, PRODUCT[0])


def test_large_results_are_ordinary_arrays():
    result = lg.matmul(np.ones((200, 3), np.int8), np.ones((3, 200), np.int8))
    assert result.flags.c_contiguous
    assert result.flags.aligned
    result += 1
    assert (pickle.loads(pickle.dumps(result)) == 4).all()


def test_calls_leak_no_references():
    stage, packed, out = lg.Dequantize(1.0), lg.pack(B), np.empty((6, 9), np.float32)
    wide = np.ones((20, 2000), np.int8)
    watched = (A, B, packed, packed._native, stage, *stage._native, out, out.dtype, None)

    def calls():
        for _ in range(2000):
            lg.matmul(A, packed, output=stage, out=out)
            lg.matmul(A, wide, output=stage)

    calls()
    before = np.array([sys.getrefcount(x) for x in watched])
    calls()
    assert abs(np.array([sys.getrefcount(x) for x in watched]) - before).max() < 50


def test_packed_is_an_immutable_snapshot_that_pickles_as_its_values():
    b = B.copy()
    packed = lg.pack(b)
    b[...] = 0
    assert (packed.shape, packed.dtype, packed.ndim) == (B.shape, B.dtype, 2)
    assert B.tobytes() in pickle.dumps(packed)
    for same in (
        packed,
        lg.pack(packed),
        copy.deepcopy(packed),
        pickle.loads(pickle.dumps(packed)),
    ):
        assert_array_equal(lg.matmul(A, same), PRODUCT)
    with pytest.raises(AttributeError, match="immutable"):
        packed.held = b


HUGE = np.broadcast_to(np.int8(1), (2**31, 1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B[1:]}, ValueError, r"\(6, 20\) has K = 20, but b of shape \(19, 9\)"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "batch axes"),
        ({"a": np.int8(1)}, ValueError, "a must have 1 to 32 dimensions, got 0"),
        ({"b": B.reshape(*[1] * 31, 20, 9)}, ValueError, "b must have 1 to 32 dimensions, got 33"),
        ({"a": A * 1j}, TypeError, r"a has type complex128.*numpy\.matmul"),
        ({"b": B * 1j}, TypeError, "b has type complex128"),
        ({"a": np.float32(A)}, TypeError, "out has type int32, but a product of floats"),
        ({"a": None}, TypeError, "a has type object"),
        ({"a": [[1, 2], [3]]}, ValueError, "a cannot be read as an array"),
        ({"a": np.ma.masked_less(A, 0)}, TypeError, "a has masked elements"),
        ({"a_zero": np.arange(6)}, ValueError, r"\[:, None\]"),
        ({"a_zero": np.arange(20)}, ValueError, r"\[:, None\]"),
        ({"a_zero": A}, ValueError, "a_zero .* constant along K"),
        ({"b_zero": B[:, :1]}, ValueError, "b_zero .* constant along K"),
        ({"b_zero": np.arange(5)}, ValueError, r"b_zero of shape \(5,\) does not broadcast"),
        ({"a_zero": 0.5}, ValueError, "a_zero must hold whole numbers, got 0.5"),
        ({"b_zero": None}, TypeError, "b_zero must hold whole numbers, got None"),
        ({"bias": np.arange(6)}, ValueError, r"bias of shape \(6,\).*\(6, 9\).*\[:, None\]"),
        ({"bias": np.ones((2, 6, 9), int)}, ValueError, "bias of shape"),
        ({"bias": np.ones(9)}, TypeError, "bias has type float64.*Dequantize"),
        ({"bias": 2**31}, OverflowError, "does not fit int32"),
        ({"bias": 2**99}, OverflowError, "no integer type"),
        ({"output": "relu"}, TypeError, "output must be a stage.*'relu'"),
        ({"output": lg.Blend(offset=[1, 2])}, ValueError, r"Blend's offset of shape \(2,\)"),
        ({"output": lg.Blend(beta=1), "out": None}, ValueError, "needs out="),
        ({"output": lg.Requantize(1)}, TypeError, "stage has int8, out has int32"),
        ({"dtype": np.int64}, TypeError, "out has int32, dtype has int64"),
        ({"dtype": np.float32, "out": None}, TypeError, "dtype has type float32.*Dequantize"),
        ({"dtype": "nonsense"}, TypeError, "dtype must be a NumPy type, got 'nonsense'"),
        ({"dtype": [], "out": None}, TypeError, "dtype"),
        ({"overflow": "clip"}, ValueError, "overflow must be .* got 'clip'"),
        ({"accumulate": "no"}, TypeError, "accumulate must be True or False, got 'no'"),
        ({"accumulate": True, "out": None}, ValueError, "needs out="),
        ({"accumulate": True, "output": lg.Blend()}, ValueError, "takes no output stage"),
        ({"out": PRODUCT.T.copy()}, ValueError, r"out has shape \(9, 6\)"),
        ({"out": np.broadcast_to(PRODUCT, (6, 9))}, ValueError, "out is read-only"),
        ({"out": PRODUCT.tolist()}, TypeError, "out must be an array or a tensor, got list"),
        ({"out": PRODUCT.astype(object)}, TypeError, "out has type object"),
        ({"kernel": 3}, TypeError, "kernel must be .* got 3"),
        ({"kernel": "nonsense"}, lg.NoKernelError, "does not contain 'nonsense'"),
        ({"a": HUGE, "b": HUGE.T, "out": None}, MemoryError, "shape"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(changes, error, message):
    out = np.empty((6, 9), np.int32)
    lg.matmul(A, B)
    lg.matmul(A, B, out=out, a_zero=np.ones((6, 1), int))
    lg.matmul(A, B, out=out)
    with pytest.raises(error, match=message):
        lg.matmul(**{"a": A, "b": B, "out": out} | changes)
    assert_array_equal(out, PRODUCT)


def test_floats_take_no_zero_points_or_integer_stages():
    a, b = np.float32(A), np.float32(B)
    with pytest.raises(TypeError, match="floats takes no zero points, but a_zero is 1"):
        lg.matmul(a, b, a_zero=1)
    with pytest.raises(TypeError, match="Requantize takes integer sums"):
        lg.matmul(a, b, output=lg.Requantize(1))
    with pytest.raises(TypeError, match="dtype has type int32"):
        lg.matmul(a, b, dtype=np.int32)
