import itertools

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import outside_data, placed, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.compat import gemmlowp
from lowgemm.compat.gemmlowp import BitDepthSetting, eight_bit_int_gemm, eight_bit_int_gemm_float

every_order = pytest.mark.parametrize("orders", list(itertools.product((False, True), repeat=3)))


def example(**changes):
    """The worked example: its sums are [[7, 10], [16, 28]]."""
    return {
        **{"transpose_a": True, "transpose_b": True, "transpose_c": False, "m": 2, "n": 2, "k": 3},
        **{"a": np.arange(1, 7, dtype=np.uint8), "a_offset": -1, "lda": 3},
        **{"b": np.arange(7, 13, dtype=np.uint8), "b_offset": -8, "ldb": 2},
        **{"c": np.full(4, 99, np.uint8), "c_offset": 3, "c_mult_int": 5, "c_shift": 2, "ldc": 2},
    } | changes


def result(**changes):
    arguments = example(**changes)
    eight_bit_int_gemm(**arguments)
    return arguments["c"].tolist()


def float_result(**changes):
    arguments = example(c=np.full(4, np.nan, np.float32), c_offset=0.5, **changes)
    del arguments["c_mult_int"], arguments["c_shift"]
    eight_bit_int_gemm_float(**arguments)
    return arguments["c"].tolist()


def stored(rng, dtype, shape, row_major):
    """A buffer with gaps, as short as it can be; its stride; and the matrix in it."""
    lines, length = shape if row_major else shape[::-1]
    ld = length + int(rng.integers(4))
    buffer = placed(values(rng, dtype, ld * (lines - 1) + length))
    matrix = np.lib.stride_tricks.sliding_window_view(buffer, length, writeable=True)[::ld]
    return buffer, ld, matrix if row_major else matrix.T


def random_call(rng, orders, dtype, stage):
    m, n, k = map(int, rng.integers(1, 70, 3))
    (a, lda, left), (b, ldb, right), (c, ldc, out) = (
        stored(rng, *role)
        for role in zip((np.uint8, np.uint8, dtype), ((m, k), (k, n), (m, n)), orders, strict=True)
    )
    a_offset, b_offset = map(int, rng.integers(-300, 10, 2))
    sums = reference.matmul(left, right, a_zero=-a_offset, b_zero=-b_offset).astype(int)
    return (*orders, m, n, k, a, a_offset, lda, b, b_offset, ldb, c, *stage, ldc), out, sums


def test_worked_examples():
    assert result() == [13, 24, 16, 39]
    assert result(transpose_c=True) == [13, 16, 24, 39]
    assert float_result() == [3.5, 8, 5, 14]


def test_a5b7_is_exact():
    assert result(bit_depth=BitDepthSetting.A5B7) == result()


def test_a_shift_of_zero_passes_the_value_through():
    assert result(c_shift=0) == [50, 95, 65, 155]


def test_the_scaled_value_does_not_wrap():
    assert result(c_offset=70000 - 7, c_mult_int=40000, c_shift=24)[0] == 167


def test_no_depth_runs_the_stage_on_zero():
    assert result(k=0) == [4] * 4
    assert float_result(k=0) == [0] * 4


def test_a_single_row_keeps_its_stride():
    assert result(m=1, transpose_a=False, a=np.uint8([1, 9, 2, 9, 3]), lda=2) == [13, 99, 16, 99]


def test_buffers_may_be_lists_and_strided_views():
    c = np.zeros(8, np.uint8)[::-2]
    assert (
        result(a=[1, 2, 3, 4, 5, 6], b=np.arange(7, 13, dtype=np.uint8).repeat(2)[::2], c=c)
        == result()
    )


@every_order
def test_every_storage_order_and_no_gap_is_written(orders):
    rng = seeded(orders)
    for _ in range(5):
        args, out, sums = random_call(rng, orders, np.uint8, (5000, 77, 19))
        before = args[12].copy()
        eight_bit_int_gemm(*args)
        assert_array_equal(out, np.clip(((sums + 5000) * 77 + 2**18) >> 19, 0, 255))
        assert (args[12] != before).sum() <= out.size
        out[...] = np.lib.stride_tricks.as_strided(before, out.shape, out.strides)
        assert_array_equal(args[12], before)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return originals.gemmlowp(tmp_path_factory.mktemp("gemmlowp")) or originals.missing(
        "libgemmlowp-dev"
    )


@pytest.mark.xdist_group("gemmlowp")
@every_order
@pytest.mark.thorough
def test_against_real_gemmlowp(orders, original):
    rng = seeded(orders)
    overloads = [
        (eight_bit_int_gemm, np.uint8, (5000, 77, 19)),
        (eight_bit_int_gemm_float, np.float32, (0.37,)),
    ]
    for (ours, dtype, stage), bit_depth in itertools.product(overloads * 5, BitDepthSetting):
        args, _, _ = random_call(rng, orders, dtype, stage)
        theirs = args[12].copy()
        original(*args[:12], theirs, *args[13:], bit_depth=bit_depth)
        ours(*args, bit_depth)
        assert_array_equal(args[12], theirs)


def test_upstreams_real_data():
    case = dict(outside_data("gemmlowp_real_data.npz"))
    given = {
        name: case[name] if case[name].ndim else case[name].item()
        for name in example()
        if name != "c"
    }
    assert result(**given, c=np.zeros(49152, np.uint8)) == case["expected_c"].tolist()


def test_freeing_resources_resets_the_thread_limit():
    default = lg.get_num_threads()
    gemmlowp.set_max_num_threads(default + 1)
    assert lg.get_num_threads() == default + 1
    for _ in range(2):
        gemmlowp.free_persistent_resources()
    assert lg.get_num_threads() == default
    assert result() == [13, 24, 16, 39]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"m": -1}, ValueError, "m must not be negative"),
        ({"k": 3.0}, TypeError, "k must be an integer"),
        ({"lda": 2}, ValueError, "lda must be at least 3, got 2"),
        ({"ldb": 3}, ValueError, "b has 6 elements, but .* need 8"),
        ({"ldc": 2**32 + 2}, ValueError, "c has 4 elements"),
        ({"a": np.zeros(6, np.int8)}, TypeError, "a must have type uint8, got int8"),
        ({"a": [256] * 6}, ValueError, "a has values that do not fit uint8"),
        ({"a": np.zeros((2, 3), np.uint8)}, ValueError, "a must be a flat buffer"),
        ({"c_shift": 32}, ValueError, r"c_shift must lie in 0\.\.31, got 32"),
        ({"transpose_b": "N"}, ValueError, "transpose_b must be True or False"),
        ({"bit_depth": 2}, ValueError, "bit_depth must be a BitDepthSetting, got 2"),
        ({"a_offset": 2**30}, OverflowError, "int32"),
    ],
)
def test_bad_arguments_write_nothing(changes, error, message):
    arguments = example(**changes)
    with pytest.raises(error, match=message):
        eight_bit_int_gemm(**arguments)
    assert (arguments["c"] == 99).all()
