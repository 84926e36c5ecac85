"""Operands of two or three values, which are multiplied by counting bits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import LAYOUTS, check, kernels_of, placed, seeded, supports

import lowgemm as lg
from lowgemm import reference

KERNELS = kernels_of("bits", ["popcount"])
SPANS = {"binary": (0, 2), "ternary": (-1, 2), "genotypes": (0, 3)}

every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)


def few(rng, name, *shape):
    return rng.integers(*SPANS[name], shape, np.int8)


@every_kernel
def test_bool_at_the_edges(kernel):
    rng = seeded(kernel.name)
    for m, n, k in itertools.product((1, 7, 41), (1, 17, 70), (0, 1, 33, 300)):
        a, b = (rng.integers(0, 3, shape, np.uint8).view(bool) for shape in ((m, k), (k, n)))
        edge = rng.choice(["start", "end"])
        check(kernel, placed(a, "rows", edge), placed(b, rng.choice(LAYOUTS[:3]), edge))


@every_kernel
@pytest.mark.parametrize("names", list(itertools.product(SPANS, repeat=2)), ids="-".join)
def test_every_pairing(kernel, names):
    rng = seeded(kernel.name, names)
    for (m, n, k), layout in zip(
        [(97, 131, 97), (100, 99, 8300)], ("rows", "backwards"), strict=True
    ):
        a, b = placed(few(rng, names[0], m, k), layout), placed(few(rng, names[1], k, n), layout)
        check(kernel, a, b)
    check(kernel, a, b, a_zero=a[:, :1], bias=b[0], output=lg.Dequantize(0.5))
    if (
        supports(kernel, a, packed := lg.pack(b))
        and lg.plan(a, packed, kernel=kernel).problem.packed
    ):
        check(kernel, a, packed)


@every_kernel
@pytest.mark.parametrize("threads", [1, 3])
def test_a_gram_matrix_of_genotypes(kernel, threads):
    lg.set_num_threads(threads)
    x = few(seeded(), "genotypes", 700, 9000).view(np.uint8)
    assert_array_equal(lg.matmul(x, x.T, kernel=kernel), np.float32(x) @ np.float32(x).T)


@pytest.mark.skipif(not KERNELS, reason="this CPU has no such kernel")
@pytest.mark.parametrize("stray", [-128, -2, 2, 3, 127])
def test_one_stray_value_anywhere_steers_a_product_off_it(stray):
    rng = seeded(stray)
    a, b = few(rng, "ternary", 130, 2100), few(rng, "ternary", 2100, 140)
    assert supports(KERNELS[0], a, b)
    lg.matmul(a, b)
    for operand, place in itertools.product((a, b), (0, -1, *rng.integers(0, 130 * 2100, 3))):
        kept, operand.flat[place] = operand.flat[place], stray
        assert not supports(KERNELS[0], a, b)
        assert_array_equal(lg.matmul(a, b), np.float32(a) @ np.float32(b))
        operand.flat[place] = kept
    assert_array_equal(lg.matmul(a, b), reference.matmul(a, b))
