import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    check,
    every_byte_kernel,
    kernels_of,
    natural_layouts,
    placed,
    run,
    seeded,
    values,
)

import lowgemm as lg
from lowgemm import reference
from lowgemm.model.stages import ACTIVATIONS, ROUNDINGS

every_isa = pytest.mark.parametrize(
    "kernel", [kernel for kernel in kernels_of("int8") if kernel.method == "tiled"], ids=str
)
every_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)


def through(stage, sums, kernel=None):
    """The stage's result for chosen sums, given as the bias of an empty product."""
    sums = np.atleast_2d(np.int32(sums))
    a, b = np.zeros((len(sums), 0), np.int8), np.zeros((0, sums.shape[1]), np.int8)
    if kernel is None:
        return lg.matmul(a, b, bias=sums, output=stage)
    return run(kernel, a, b, bias=sums, output=stage)


def sums_of_every_size(rng, *shape):
    return values(rng, np.int32, *shape) >> rng.integers(0, 31, shape, np.int32)


@pytest.mark.parametrize(
    ("rounding", "scale", "zero", "sums", "expected"),
    [
        ("half_even", 0.5, 0, [1, 3, 5, -1, -3], [0, 2, 2, 0, -2]),
        ("half_even", 0.5, 1, [5], [3]),  # the zero point is added after rounding
        ("half_away", 0.5, 0, [1, 3, 5, -1, -3], [1, 2, 3, -1, -2]),
        ("half_away", 0.49999999999999994, 0, [1, -1], [0, 0]),
        ("double", 0.25, 0, [5, -10], [2, -3]),
        ("single", 0.25, 0, [5, -10], [1, -2]),
        ("double", lg.Multiplier(2**30, 0), 0, [3, -3], [2, -1]),
        ("double", lg.Multiplier(1717986918, -3), 10, [1234], [133]),
        ("double", lg.Multiplier(1610612736, 2), 0, [7], [21]),
        ("double", lg.Multiplier(-(2**31), -20), 0, [-(2**31)], [2048]),
        ("double", lg.Multiplier(2**30, -1), 100, [-10], [97]),
    ],
)
def test_worked_examples(rounding, scale, zero, sums, expected):
    stage = lg.Requantize(scale, zero=zero, dtype=np.int16, rounding=rounding)
    assert through(stage, sums).tolist() == [expected]
    assert reference.apply(stage, np.int32(sums)).tolist() == expected


def test_worked_examples_of_onnx():
    def staged(acc, stage):
        return lg.matmul(np.int8([0]), np.int8([0]), bias=acc, output=stage)

    assert lg.matmul(np.uint8([11, 7, 3]), np.uint8([1, 2, 3]), a_zero=12) == -38
    scale = np.float32(0.0066) * np.float32(0.00705) / np.float32(0.0107)
    assert staged(11475, lg.Requantize(scale, zero=118, dtype=np.uint8)) == 168
    assert staged(-(10**6), lg.Requantize(scale)) == -128  # saturated, not wrapped
    stage = lg.Dequantize(0.5, row_scale=4 / 255, bias=1)
    y = lg.matmul(np.uint8([0, 64, 96, 255]), np.int8([1, 2, 3, 4]), a_zero=64, output=stage)
    assert y == pytest.approx(7.243138)
    assert staged(10, lg.Dequantize(2 * 0.5 * 0.25)) == 2.5  # QGemm
    assert staged(10, lg.Requantize(2 * 0.5 * 0.25, zero=1)) == 3


def test_worked_examples_of_gemmlowps_output_stages():
    def staged(acc, **options):
        return lg.matmul(np.int8([acc]), np.int8([1]), **options)

    assert staged(7, bias=3, output=lg.Requantize(5 / 4, rounding="half_away")) == 13
    assert staged(7, bias=-9) == -2
    assert staged(9, output=lg.Requantize(1, clamp=(0, 6))) == 6
    casts = [staged(0, bias=300, output=lg.Requantize(1, dtype=t)) for t in ("u1", "i1", "i2")]
    assert casts == [255, 127, 300]
    assert staged(0, bias=300, dtype=np.uint8, overflow="wrap") == 44


def test_multipliers_from_scales():
    fixed = lg.Multiplier.from_scale([0.25, 0.1, 3, 0, -3, 2.0**-33, 1 - 2.0**-40, 1e30])
    assert fixed.q.tolist() == [2**30, 1717986918, 1610612736, 0, -1610612736, 0, 2**30, 2**31 - 1]
    assert fixed.exponent.tolist() == [-1, -3, 2, 0, 2, 0, 1, 31]


@every_isa
@every_rounding
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_requantize_over_the_whole_range(kernel, rounding, dtype):
    rng, n = seeded(rounding), 63 * 5
    sums, exponent = sums_of_every_size(rng, 300, n), np.arange(n) % 63 - 31
    powers_of_two = np.where(rng.random(n) < 0.5, 2**30, values(rng, np.int32, n))  # many ties
    scales = (lg.Multiplier(powers_of_two, exponent), rng.standard_normal(n) * 2.0**exponent)
    for scale, (zero, clamp) in zip(scales, [(3, None), (-7, (-20, 100))], strict=True):
        stage = lg.Requantize(scale, zero=zero, dtype=dtype, rounding=rounding, clamp=clamp)
        assert_array_equal(through(stage, sums, kernel), reference.apply(stage, sums), strict=True)


@every_rounding
def test_nothing_wraps_with_extreme_zero_points_and_clamps(rounding):
    sums = np.int32([[0, 1, -1, 2**31 - 1, -(2**31), 2**30 + 64, -(2**30) - 64]])
    for zero in (2**31 - 1, -(2**31), -(2**30), 2**30):
        for scale, clamp in [(1.0, None), (1e30, (-(10**12), 10**12)), (0.5, (500, 600))]:
            stage = lg.Requantize(scale, zero=zero, rounding=rounding, clamp=clamp)
            assert_array_equal(through(stage, sums), reference.apply(stage, sums))


@every_byte_kernel
@pytest.mark.parametrize("form", [(), (70,), (9, 1), (2, 9, 70)])
def test_stages_fused_into_every_kernel(kernel, form):
    rng = seeded(kernel.name)
    a, b = map(
        placed,
        (values(rng, np.uint8, 2, 9, 50), values(rng, np.int8, 50, 70)),
        natural_layouts(kernel),
    )
    stage = lg.Requantize(rng.uniform(1e-4, 2e-3, form), zero=131, dtype=np.uint8)
    for layout in ("rows", "columns"):
        out = placed(np.zeros((2, 9, 70), np.uint8), layout)
        check(kernel, a, b, out, a_zero=120, bias=values(rng, np.int16, 70), output=stage)


@every_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
def test_dequantize_is_exact_without_a_smooth_activation(kernel, dtype, activation):
    rng = seeded(activation)
    sums, options = sums_of_every_size(rng, 40, 77), {"activation": activation, "dtype": dtype}
    stage = lg.Dequantize(
        rng.random(77), row_scale=rng.random((40, 1)), bias=rng.random(77), **options
    )
    assert_array_equal(through(stage, sums, kernel), reference.apply(stage, sums), strict=True)


@every_isa
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_meet_their_tolerance(kernel, activation):
    sums = np.append(np.arange(-40_000, 40_000), sums_of_every_size(seeded(), 2000))[None]
    for scale in (1 / 4000, 1e20):
        stage = lg.Dequantize(scale, activation=activation)
        actual = through(stage, sums, kernel)
        assert_allclose(actual, reference.apply(stage, sums), rtol=1e-6, atol=1e-6)


@every_isa
def test_blend_rounds_once_and_saturates(kernel):
    rng = seeded()
    a, b = values(rng, np.int8, 9, 30), values(rng, np.uint8, 30, 70)
    previous = sums_of_every_size(rng, 9, 70)
    for alpha, beta in [(1, 0), (1, 1), (0.5, 2), (-1e6, 0.25)]:
        stage = lg.Blend(alpha, beta, values(rng, np.int32, 70) >> 3)
        expected = reference.matmul(a, b, output=stage, previous=previous)
        assert_array_equal(run(kernel, a, b, previous.copy(), output=stage), expected, strict=True)


def test_a_stage_refuses_a_sum_beyond_int32_and_takes_one_that_just_fits():
    a, stage = np.full((1, 140_000), -128, np.int8), lg.Dequantize(1.0)
    with pytest.raises(OverflowError, match="takes int32"):
        lg.matmul(a, a.T, output=stage)
    b = a.T.copy()
    b[131_071:] = 0
    assert lg.matmul(a, b, output=stage).item() == 131_071 * 2**14


def test_stages_are_immutable_snapshots_that_pickle():
    scale = np.array([0.5, 0.25])
    stages = [
        lg.Requantize(scale, zero=3, clamp=(0, 50), dtype=np.uint8),
        lg.Requantize(lg.Multiplier.from_scale(scale), rounding="double"),
        lg.Dequantize(scale, bias=1, activation="silu"),
        lg.Blend(2, offset=scale),
    ]
    before = [through(stage, [40, 80]) for stage in stages]
    scale[:] = 9
    for stage, expected in zip(stages, before, strict=True):
        assert_array_equal(through(pickle.loads(pickle.dumps(stage)), [40, 80]), expected)
        with pytest.raises(AttributeError, match="immutable"):
            stage.dtype = np.int16


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lg.Requantize(np.nan), ValueError, "scale must be finite, got nan"),
        (lambda: lg.Requantize(1e300), ValueError, "scale must fit float32"),
        (lambda: lg.Requantize(1j), TypeError, "scale must hold real numbers"),
        (lambda: lg.Requantize(1, zero=0.5), ValueError, "zero must hold whole numbers, got 0.5"),
        (lambda: lg.Requantize(1, zero=2**31), ValueError, "zero must lie in"),
        (lambda: lg.Requantize(1, dtype=np.int32), TypeError, "int8, uint8, int16, got int32"),
        (lambda: lg.Requantize(1, rounding="up"), ValueError, "rounding must be .* got 'up'"),
        (lambda: lg.Requantize(1, clamp=(5, 4)), ValueError, r"clamp .* \(5, 4\)"),
        (lambda: lg.Multiplier(2**31, 0), ValueError, "q must lie in"),
        (lambda: lg.Multiplier(1, 32), ValueError, r"exponent must lie in -31\.\.31, got 32"),
        (lambda: lg.Multiplier([1, 2], [1, 2, 3]), ValueError, "do not broadcast"),
        (lambda: lg.Dequantize(1, activation="tanh"), ValueError, "activation .* got 'tanh'"),
        (lambda: lg.Dequantize(1, bias=[np.inf]), ValueError, "bias must be finite"),
        (lambda: lg.Blend([1, 2]), ValueError, "alpha must be one number"),
    ],
)
def test_bad_stage_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
