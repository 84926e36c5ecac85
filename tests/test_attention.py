"""`attention` against the reference, on every kernel."""

import tracemalloc

import ml_dtypes
import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import kernels_of, placed, seeded

import lowgemm as lg
from lowgemm import reference

# For each family: its type, its `bits`, and its error in units of the values' size.
FAMILIES = {
    "float32": (np.float32, None, 3e-6),
    "bfloat16": (ml_dtypes.bfloat16, None, 1e-2),
    "int8": (np.float32, 8, 3e-2),
}
KERNELS = [x for family in FAMILIES for x in kernels_of(family, ["attention"])]
any_bits = pytest.mark.parametrize("bits", [None, 8])


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(actual, arrays, error, **options):
    expected = reference.attention(*arrays, **options)
    assert actual.shape == expected.shape
    assert_allclose(actual.astype("f8"), expected, rtol=0, atol=error * float(abs(arrays[2]).max()))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_any_shape_at_the_edges(kernel, causal):
    rng, (dtype, bits, error) = seeded(kernel.name, causal), FAMILIES[kernel.dot.name]
    for _ in range(14):
        queries = rng.choice([5, 24, 31, 53] + [1, 3] * (not bits))
        keys, width, values = rng.choice([1, 7, 64, 130, 300]), *rng.choice([1, 16, 33, 80], 2)
        heads, group = rng.integers(1, 3, 2)
        shapes = (heads * group, queries, width), (heads, keys, width), (heads, keys, values)
        layout, edge = rng.choice(["rows", "padded", "reversed"]), rng.choice(["start", "end"])
        arrays = [placed(normal(rng, 2, *shape).astype(dtype), layout, edge) for shape in shapes]
        options = {"causal": causal, "scale": rng.choice([0.1, -0.1])}
        if not causal:
            seen = np.arange(keys) < rng.integers(0, keys + 1, (2, 1, queries, 1))
            options["mask"] = placed(seen & (rng.random(keys) < 0.8), edge=edge)
        for _ in range(2):  # the second is a repeated call
            assert_close(
                lg.attention(*arrays, bits=bits, kernel=kernel, **options), arrays, error, **options
            )


@any_bits
@pytest.mark.parametrize("shape", [(), (300,), (9, 1), (2, 1, 1, 300), (3, 9, 300)])
def test_masks_that_are_added(shape, bits):
    rng = seeded(shape)
    arrays = normal(rng, 2, 3, 9, 16), normal(rng, 2, 3, 300, 16), normal(rng, 2, 3, 300, 16)
    mask = np.where(rng.random(shape) < 0.3, -np.inf, rng.standard_normal(shape))
    assert_close(
        lg.attention(*arrays, mask=mask, bits=bits), arrays, 2e-2 if bits else 3e-6, mask=mask
    )


@any_bits
def test_a_row_that_sees_nothing_is_zero_and_a_nan_stays_in_its_row(bits):
    q, k, v = (normal(seeded(i), 600, 8) for i in range(3))
    mask, q[5, 0] = np.ones((600, 600), bool), np.nan
    mask[[0, 77]] = False
    result = lg.attention(q, k, v, mask=mask, bits=bits)
    assert not result[[0, 77]].any()
    assert np.flatnonzero(np.isnan(result).any(1)).tolist() == [5]


@any_bits
def test_the_unfilled_part_of_a_cache_is_not_read(bits):
    q, k, v = (normal(seeded(i), 2, n, 32) for i, n in enumerate((6, 900, 900)))
    expected = lg.attention(q, k[:, :270], v[:, :270], mask=np.ones(270, bool), bits=bits)
    k[:, 270:] = v[:, 270:] = np.nan
    assert_array_equal(lg.attention(q, k, v, mask=np.arange(900) < 270, bits=bits), expected)


def test_huge_scores_and_masks_do_not_overflow():
    q, k, v = (normal(seeded(i), 20, 8) for i in range(3))
    assert_close(lg.attention(q * 1e15, k * 1e15, v), (q * 1e15, k * 1e15, v), 1e-6)
    mask = np.where(np.tri(20, k=-1), 0, np.finfo("f4").min).astype("f4")
    assert_close(lg.attention(q, k, v, mask=mask), (q, k, v), 1e-6, mask=mask)


@pytest.mark.parametrize(
    "flaw", ["offset keys", "offset values", "unlike columns", "unlike rows", "sink", "dead"]
)
def test_eight_bits_on_structure(flaw):
    rng = seeded(flaw)
    q, k, v = normal(rng, 40, 64), normal(rng, 1000, 64), normal(rng, 1000, 64)
    k += 50 * normal(rng, 64) * (flaw == "offset keys")
    v += 50 * normal(rng, 64) * (flaw == "offset values")
    if flaw == "unlike columns":
        v *= np.exp(3 * normal(rng, 64))
    if flaw == "unlike rows":
        q *= rng.uniform(1e-3, 1.5, (40, 1)).astype("f4")
    if flaw == "sink":  # one key takes most of the weight, and no other rounds to more than a step
        q[:, 0], k[:, 0], k[0, 0], v[0] = 4, 0, 16, 0
    if flaw == "dead":
        q[::2], k[:300], v[:, ::3] = 0, 0, 0
    errors = abs(lg.attention(q, k, v, bits=8) - reference.attention(q, k, v))
    assert (errors <= 0.05 * v.std(0) + 1e-4).all()


@any_bits
@pytest.mark.parametrize("causal", [False, True])
def test_the_same_bits_on_any_threads(bits, causal):
    arrays, results = [normal(seeded(i), 1, 3, 700, 48) for i in range(3)], []
    for threads in (1, 2, 5):
        lg.set_num_threads(threads)
        results.append(lg.attention(*arrays, causal=causal, bits=bits))
        assert_array_equal(results[-1], results[0])


@any_bits
def test_memory_is_flat_in_the_keys(bits):
    q, k = normal(seeded(), 64, 32), normal(seeded(), 32768, 32)
    lg.set_num_threads(1)
    lg.attention(q, k[:300], k[:300], bits=bits)
    lg.release()
    tracemalloc.start()
    lg.attention(q, k, k, bits=bits)
    assert tracemalloc.get_traced_memory()[1] < 64 * 32768 * 4 * 0.6
    tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_matches_torch_on_tensors(dtype):
    torch = originals.module("torch")
    q, k, v = (
        torch.randn(2, n, heads, 24).to(getattr(torch, dtype)).transpose(1, 2)
        for n, heads in ((9, 6), (14, 2), (14, 2))
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    for out in (None, None, torch.empty_like(q)):
        actual = lg.attention(q, k, v, causal=True, out=out)
        torch.testing.assert_close(actual, expected, atol=4 * torch.finfo(q.dtype).eps, rtol=0)
    assert actual is out


def test_input_as_users_have_it(tmp_path):
    q, k, v = (normal(seeded(i), 4, 9, 16) for i in range(3))
    expected = lg.attention(q, k, v)
    mapped = np.lib.format.open_memmap(tmp_path / "k.npy", "w+", k.dtype, k.shape)
    mapped[:] = k
    unaligned = np.frombuffer(b"0" + k.tobytes(), k.dtype, offset=1).reshape(k.shape)
    for form in (k.tolist(), k.astype(">f4"), mapped, np.asfortranarray(k), unaligned):
        assert_array_equal(lg.attention(q, form, v), expected)
    assert_array_equal(lg.attention(q, k, v, out=k), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 6, 5, 8), (1, 2, 7, 8), (3, 7, 4)),
        ((5, 8), (3, 1, 7, 8), (7, 8)),
        ((2, 0, 8), (2, 7, 8), (2, 7, 8)),
        ((5, 8), (0, 8), (0, 3)),
        ((5, 0), (7, 0), (7, 3)),
        ((0, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)),
    ],
)
def test_broadcast_and_empty_axes(shapes):
    for first in ([[max(x, 1) for x in shape] for shape in shapes], shapes):
        arrays = [normal(seeded(), *shape) for shape in first]
        assert_allclose(lg.attention(*arrays), reference.attention(*arrays), atol=1e-5)


def test_a_plan_says_which_kernel_runs():
    q = normal(seeded(), 2, 40, 32)
    plan = lg.plan_attention(q, q, q, bits=8, causal=True)
    assert "_int8_attention" in str(plan)
    assert_array_equal(plan(q, q, q), lg.attention(q, q, q, bits=8, causal=True))


Q = np.ones((2, 4, 5, 8), np.float32)


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ((Q, Q[..., :7], Q), {}, ValueError, "must have one width"),
        ((Q, Q, Q[..., :4, :]), {}, ValueError, "as many keys"),
        ((Q, Q[:, :3], Q[:, :3]), {}, ValueError, "3 heads of k .* the 4 of q"),
        ((Q, Q[[0, 0, 0]], Q), {}, ValueError, "do not broadcast"),
        ((Q, Q, Q[0, 0, 0]), {}, ValueError, "v must have 2 to"),
        ((Q, Q.astype("f2"), Q), {}, TypeError, "k is float16"),
        ((Q, Q, Q), {"mask": np.ones((3, 5, 5), bool)}, ValueError, "mask of shape"),
        ((Q, Q, Q), {"mask": np.ones((5, 4), bool)}, ValueError, "mask of shape"),
        ((Q, Q, Q), {"mask": np.ones((1, 1, 1, 5, 5), bool)}, ValueError, "mask of shape"),
        ((Q, Q, Q), {"mask": np.ones((5, 5), int)}, TypeError, "mask must hold bools or floats"),
        ((Q, Q, Q), {"bits": 4}, ValueError, "bits must be 8, got 4"),
        ((Q, Q, Q), {"scale": np.nan}, ValueError, "scale must be finite"),
    ],
)
def test_bad_arguments_leave_out_alone(arrays, options, error, message):
    out = np.full_like(Q, 7)
    lg.attention(Q, Q, Q, mask=np.ones((5, 5), bool)), lg.attention(Q, Q, Q)
    for given in ({}, {"out": out}):
        with pytest.raises(error, match=message):
            lg.attention(*arrays, **options, **given)
    assert (out == 7).all()
