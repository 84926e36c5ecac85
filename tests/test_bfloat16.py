"""bfloat16 operands and results, as arrays of `ml_dtypes` and as tensors."""

import pickle

import numpy as np
import originals
import pytest
from numpy.testing import assert_array_equal
from support import (
    LAYOUTS,
    forbid_the_general_path,
    kernels_of,
    natural_layouts,
    placed,
    python,
    run,
    seeded,
    supports,
)

import lowgemm as lg
from lowgemm import reference

BF16 = np.dtype(originals.module("ml_dtypes").bfloat16)

every_float_kernel = pytest.mark.parametrize("kernel", kernels_of("float32"), ids=str)


def whole(rng, *shape, dtype=BF16):
    """Sums of these are exact in float32, so only the one rounding of the result remains."""
    return rng.integers(-60, 60, shape).astype(dtype)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.astype(np.float32), expected.astype(np.float32), strict=True)


@every_float_kernel
def test_any_size_and_layout_rounds_once(kernel):
    rng = seeded(kernel.name)
    for m, n, k in [(1, 1, 1), (3, 70, 33), (29, 17, 300), (50, 131, 9)]:
        for layouts in (natural_layouts(kernel), rng.choice(LAYOUTS, 2)):
            a, b = map(placed, (whole(rng, m, k), whole(rng, k, n)), layouts)
            if supports(kernel, a, b):
                result = lg.matmul(a, b, out=placed(np.ones((m, n), BF16)), kernel=kernel)
                assert_same_bits(result, reference.matmul(a, b))


@pytest.mark.parametrize("kernel", kernels_of("float32", ["sweep"]), ids=str)
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_every_value_converts_exactly_both_ways(kernel):
    bits, one = np.arange(2**16, dtype=np.uint32)[None], np.ones((1, 1), np.float32)
    assert_same_bits(run(kernel, one, bits.astype("u2").view(BF16)), (bits << 16).view("f4"))
    around_ties = np.hstack([(bits << 16) + low for low in (0x7FFF, 0x8000, 0x8001)]).view("f4")
    result = lg.matmul(one, around_ties, dtype=BF16, kernel=kernel)
    assert_same_bits(result, around_ties.astype(BF16))


@pytest.mark.parametrize(("other", "result"), [(BF16, BF16), ("f2", "f4"), ("f4", "f4")])
def test_mixed_packed_and_batched(other, result, monkeypatch):
    rng = seeded(str(other))
    a, b, bias = whole(rng, 3, 9, 200, dtype=other), whole(rng, 3, 200, 70), whole(rng, 70)
    expected, packed = reference.matmul(a, b, bias=bias), pickle.loads(pickle.dumps(lg.pack(b)))
    assert expected.dtype == result
    assert packed.nbytes < 1.3 * b.nbytes
    assert_same_bits(np.asarray(packed), b)
    assert_same_bits(lg.matmul(a[0, 0], b[0, :, 0]), reference.matmul(a[0, 0], b[0, :, 0]))
    results = [lg.matmul(a, right, bias=bias) for right in (b, packed)]
    forbid_the_general_path(monkeypatch)
    for found in results + [lg.matmul(a, right, bias=bias) for right in (b, packed)]:
        assert_same_bits(found, expected)


def test_accumulating_rounds_once():
    a, b, c = (whole(seeded(i), 20, 20) for i in range(3))
    result = lg.matmul(a, b, out=c.copy(), accumulate=True)
    assert_same_bits(result, reference.matmul(a, b, bias=c))


def test_a_layer_and_a_stage_give_arrays_too():
    layer, x = lg.Linear(seeded().normal(size=(9, 40))), whole(seeded(), 5, 40)
    assert_same_bits(layer(x), layer(x.astype(np.float32)).astype(BF16))
    a, stage = x.astype(np.int8), lg.Dequantize(0.37, dtype=BF16)
    assert_same_bits(lg.matmul(a, a.T, output=stage), reference.matmul(a, a.T, output=stage))


def test_tensors_need_no_ml_dtypes_and_do_not_mind_its_arrival():
    originals.module("torch")
    code = """
        import pickle, sys, torch
        a, b = torch.randint(-60, 60, (2, 30, 30)).bfloat16()
        packed, column, expected = lg.pack(b), lg.pack(b[:, 0]), (a.float() @ b.float()).bfloat16()

        def check():
            for right in (b, packed, pickle.loads(pickle.dumps(packed))) * 2:
                assert torch.equal(lg.matmul(a, right), expected)
            assert torch.equal(lg.matmul(a[0], column), expected[0, 0])
            assert torch.equal(lg.matmul(x := a.clone(), b, out=x), expected)

        check()
        assert "ml_dtypes" not in sys.modules
        try:
            lg.matmul(*np.ones((2, 3, 3), np.float32), dtype=torch.bfloat16)
        except TypeError as error:
            print(error)
        import ml_dtypes
        check()
        assert (np.asarray(packed).astype("f4") == b.float().numpy()).all()
    """
    assert python(code) == "bfloat16 results are for tensors, or need ml_dtypes"
