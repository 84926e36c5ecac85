"""The kernels for narrow values, and the scan that must prove them narrow on every call."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import LAYOUTS, check, kernels_of, placed, seeded, supports, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import catalog, host

every_kernel = pytest.mark.parametrize(
    "kernel", kernels_of("int8", ["winograd"]) + kernels_of("int7"), ids=str
)
has_winograd = pytest.mark.skipif(
    not (kernels_of("int8", ["winograd"]) and host.has_spare_vector_pipes()), reason="needs Zen 4"
)
scanning = pytest.mark.skipif(not catalog.gains_from_narrow_bytes(), reason="this CPU cannot gain")


def between(rng, low, high, *shape):
    x = rng.integers(low - 9, high + 10, shape).clip(low, high)
    return x.astype(np.int8 if low < 0 else np.uint8)


@every_kernel
def test_every_edge_on_booleans(kernel):
    rng = seeded()
    for m, n in itertools.product(range(1, 27), (1, 16, 17, 32, 49, 64, 97)):
        k = rng.choice([0, 1, 4, 5, 8, 9, 12, 13, 63, 64, 72, 77])
        a, b = placed(values(rng, np.bool_, m, k)), placed(values(rng, np.bool_, k, n))
        check(kernel, a, b, placed(np.ones((m, n), np.int32)))


@scanning
@every_kernel
@pytest.mark.parametrize(
    "spans", [((-32, 31), (-64, 63)), ((0, 63), (0, 63)), ((-64, 63), (0, 31))]
)
def test_the_widest_values_that_it_takes(kernel, spans):
    rng = seeded(spans)
    lg.set_num_threads(3)
    for (m, n, k), layout in zip(
        [*rng.integers(96, 200, (5, 3)), (100, 300, 4101)], LAYOUTS, strict=True
    ):
        a, b = placed(between(rng, *spans[0], m, k), layout), placed(between(rng, *spans[1], k, n))
        check(kernel, a, b)
        for x, y in itertools.product(*spans):
            check(kernel, np.full_like(a, x), np.full_like(b, y))
        if spans[0] != (-64, 63):
            check(kernel, a, lg.pack(b), a_zero=3, bias=b[0], output=lg.Requantize(1e-3))


@scanning
@pytest.mark.parametrize("kernel", kernels_of("int7"), ids=str)
def test_no_pair_saturates_beside_a_full_range_operand(kernel):
    for a_value, b_value in itertools.product(
        (np.uint8(255), np.int8(127), np.int8(-128)), (-64, 63)
    ):
        a, b = np.full((99, 101), a_value), np.full((101, 97), b_value, np.int8)
        check(kernel, a, b, a_zero=1, b_zero=2)
        check(kernel, b.T, a.T)
    b[-1, -1] = 64
    assert not supports(kernel, a, b)


@scanning
@pytest.mark.parametrize("kernel", kernels_of("int7"), ids=str)
@pytest.mark.parametrize("a_ends", [(-128, 127), (-64, 63), (0, 63), (-32, 31), (-2, 2)])
def test_no_sum_of_steps_leaves_int16(kernel, a_ends):
    for b_ends in [(-64, 63), (-32, 31), (-16, 15), (-8, 7), (-2, 1)]:
        a, b = (np.int8(np.resize(x, (97, 1)).repeat(131, 1)) for x in (a_ends, b_ends))
        check(kernel, a, b.T, a_zero=5)
        check(kernel, a, lg.pack(b.T))


@has_winograd
def test_one_wide_value_sends_a_call_or_a_plan_to_another_kernel():
    rng = seeded()
    a, b = between(rng, -64, 63, 300, 400), between(rng, -64, 63, 400, 300)
    plan = lg.plan(a, b)
    assert plan.kernel.method == "winograd"
    for x, outlier in [(a, 64), (a, -65), (b, 64), (b, -65), (b, -128)]:
        lg.matmul(a, b)
        kept, x[-1, -1] = x[-1, -1], outlier
        assert not supports(plan.kernel, a, b)
        for call in (lg.matmul, plan, lambda a, b: lg.matmul(a, lg.pack(b))):
            assert_array_equal(call(a, b), reference.matmul(a, b))
        x[-1, -1] = kept


@has_winograd
def test_small_counts_take_it_and_one_triangle():
    x = seeded().integers(0, 9, (301, 2500), np.int8)
    plan = lg.plan(x, x.T)
    assert plan.kernel.driver(plan.problem.rounded()).triangular
    assert plan.kernel.method == "winograd"
    check(plan.kernel, x, x.T)
