import dataclasses
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.compat.arm_gemm import (
    GemmArgs,
    GemmConfig,
    GemmImplementation,
    GemmMethod,
    KernelDescription,
    Requantize32,
    find_implementation,
    gemm,
    get_compatible_kernels,
    get_gemm_method,
)

NATIVE, HYBRID = GemmMethod.GEMM_NATIVE, GemmMethod.GEMM_HYBRID


def configured(**config):
    return GemmArgs(200, 200, 200, config=GemmConfig(**config))


def test_the_worked_example_of_requantizing():
    stage, c = Requantize32([2], 12, 1, 100, shift=-1, mul=2**30), np.zeros(1, np.uint8)
    gemm(GemmArgs(1, 1, 2, dtype=np.uint8), stage).execute([10, 20], [3, 0], c)
    assert c == 97


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_batches_share_b_and_the_bias_and_multis_do_not(dtype):
    rng = seeded(str(dtype))
    a, b = values(rng, dtype, 2, 3, 9, 20), values(rng, dtype, 2, 1, 20, 35)
    bias = values(rng, np.int16, 2, 1, 1, 35)
    expected = reference.matmul(a, b, bias=bias)
    for tr_a, tr_b, hint in itertools.product((False, True), repeat=3):
        instance = gemm(GemmArgs(9, 35, 20, 3, 2, tr_a, tr_b, pretransposed_hint=hint, dtype=dtype))
        left, right = (x.mT.copy() if t else x.copy() for x, t in ((a, tr_a), (b, tr_b)))
        c = np.zeros_like(expected)
        instance.execute(left, right, c, bias)
        assert_allclose(c, expected, rtol=0, atol=0.01)
        instance.pretranspose_b(right.ravel())
        right[...] = c[...] = 0
        instance.execute(left.ravel(), None, c.ravel(), bias.ravel())
        assert_allclose(c, expected, rtol=0, atol=0.01)


def test_every_compatible_kernel_requantizes_alike_per_column():
    rng = seeded()
    a = values(rng, np.int8, 7, 30)
    b = values(rng, np.int8, 30, 19)
    bias = values(rng, np.int16, 19)
    mul, shift = rng.integers(2**30, 2**31, 19), rng.integers(-12, 2, 19)
    stage = Requantize32(bias, 3, -4, 5, shift, mul, -100, 90)
    output = lg.Requantize(lg.Multiplier(mul, shift), zero=5, rounding="double", clamp=(-100, 90))
    expected = reference.matmul(a, b, a_zero=3, b_zero=-4, bias=bias, output=output)
    args = GemmArgs(7, 19, 30, pretransposed_hint=True)
    kernels = get_compatible_kernels(args, stage)
    assert GemmMethod.GEMM_HYBRID_QUANTIZED in [kernel.method for kernel in kernels]
    for kernel in kernels:
        instance = gemm(
            dataclasses.replace(args, config=GemmConfig(kernel.method, kernel.name)), stage
        )
        assert instance.kernel.name == kernel.name
        c = np.zeros_like(expected)
        instance.pretranspose_b(b)
        instance.execute(a, None, c)
        assert_array_equal(c, expected)


def test_alpha_beta_threads_and_working_space():
    lg.set_num_threads(4)
    one, any_number = (
        gemm(GemmArgs(300, 300, 300, alpha=2, beta=1, maxthreads=n, dtype="f4")) for n in (1, 0)
    )
    assert any_number.working_size == 4 * one.working_size
    space, (a, c) = np.zeros(one.working_size, np.uint8), np.ones((2, 300, 300), np.float32)
    one.set_working_space(space)
    one.execute(a, a, c)
    assert (c == 601).all()
    assert space.any()


def test_a_config_only_moves_the_default_flag():
    plain, filtered = (
        get_compatible_kernels(args) for args in (configured(), configured(filter="portable"))
    )
    assert [kernel[:2] for kernel in plain] == [kernel[:2] for kernel in filtered]
    x = np.full((200, 200), 127, np.int8)
    assert [kernel.name for kernel in plain if kernel.is_default] == [lg.plan(x, x).kernel.name]
    assert [kernel.name for kernel in filtered if kernel.is_default] == ["portable_int8_tiled"]
    assert get_gemm_method(configured(method=NATIVE, filter="portable")) == (
        NATIVE,
        "portable_int8_sweep",
        True,
    )


def test_when_nothing_is_selected_nothing_is_flagged():
    for args in (configured(filter="PORTABLE"), configured(method=HYBRID)):
        assert not any(kernel.is_default for kernel in get_compatible_kernels(args))
        assert get_gemm_method(args) == KernelDescription() == (GemmMethod.DEFAULT, "", False)
        assert gemm(args) is None


def test_a_users_own_list():
    listed = [
        GemmImplementation(NATIVE, "never", is_supported=lambda args: False),
        GemmImplementation(NATIVE, "shy", is_recommended=lambda args: False),
        GemmImplementation(HYBRID, "tall", None, lambda args: args.m > 100, lambda args: args.m),
        GemmImplementation(GemmMethod.DEFAULT, ""),
        GemmImplementation(NATIVE, "past the end"),
    ]
    assert find_implementation(GemmArgs(1, 1, 1), None, listed).name == "shy"
    assert gemm(configured(), None, listed) == 200
    assert find_implementation(configured(method=NATIVE), None, listed).name == "shy"
    assert [kernel.name for kernel in get_compatible_kernels(configured(), None, listed)] == [
        "shy",
        "tall",
    ]
    staged = [GemmImplementation(NATIVE, "staged", lambda args, stage: stage == "mine")]
    assert find_implementation(configured(), "mine", staged) is staged[0]


@pytest.mark.parametrize("estimates", [(900, 400, 400), (900, 0, 1)])
def test_worked_examples_of_cycle_estimates(estimates):
    listed = [
        GemmImplementation(NATIVE, "x", cycle_estimate=lambda args, n=n: n) for n in estimates
    ]
    assert find_implementation(configured(), None, listed) is listed[1]


def test_bad_buffers_write_nothing():
    instance, x, c = gemm(GemmArgs(2, 3, 4)), np.ones(12, np.int8), np.zeros(6, np.int32)
    for arguments, error, message in [
        ((x[:7], x, c), ValueError, "a must have shape .* 8 flat"),
        ((x, x.reshape(3, 4), c), ValueError, "b must have shape"),
        ((x, None, c), ValueError, "pretranspose_b"),
        ((np.uint8(x), x, c), TypeError, "a must have type int8"),
        ((x, x, c, [1, 2]), ValueError, "bias must have shape"),
    ]:
        with pytest.raises(error, match=message):
            instance.execute(*arguments)
    assert not c.any()
