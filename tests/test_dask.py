import os

import numpy as np
import originals
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import linux_only, seeded, values

import lowgemm as lg

da = originals.module("dask.array")

import lowgemm.dask as lgd  # noqa: E402


def chunked(rng, x):
    return da.from_array(x, tuple(int(rng.integers(1, size + 2)) for size in x.shape))


@pytest.mark.parametrize(
    "shapes",
    [
        ((9, 30), (30, 7)),
        ((30,), (30, 7)),
        ((9, 30), (30,)),
        ((30,), (30,)),
        ((2, 1, 5, 9), (3, 9, 4)),
        ((30,), (3, 2, 30, 7)),
        ((4, 0), (0, 3)),
    ],
    ids=str,
)
def test_any_chunking_gives_the_bits_of_one_process(shapes):
    rng, (a_shape, b_shape) = seeded(shapes), shapes
    a, b = values(rng, np.uint8, *a_shape), values(rng, np.int8, *b_shape)
    shape = (a @ b).shape
    zeros = {
        "a_zero": values(rng, np.int8, *a_shape[:-1] or b_shape[:-2], 1),
        "b_zero": values(rng, np.int8, *b_shape[:-2], 1, *b_shape[-1:][: len(b_shape) - 1]),
    }
    scale, bias = rng.uniform(1e-4, 1e-3, shape[-1:]), np.asarray(values(rng, np.int16, *shape))
    for options in [
        {},
        {"dtype": np.int16, "overflow": "wrap", "a_zero": 3},
        {**zeros, "bias": bias, "output": lg.Requantize(scale, rounding="double")},
        {"bias": 5, "output": lg.Dequantize(scale, bias=bias)},
    ]:
        lazy = {
            name: chunked(rng, x) if isinstance(x, np.ndarray) else x for name, x in options.items()
        }
        for result in (
            lgd.matmul(chunked(rng, a), chunked(rng, b), **lazy),
            lgd.matmul(a, chunked(rng, b), **options),
        ):
            expected = lg.matmul(a, b, **options)
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            assert_array_equal(result.compute(), expected, strict=True)


def test_overflow_is_judged_on_the_whole_sum():
    def dot(x, y, **options):
        return lgd.matmul(da.from_array(np.array(x), 1), np.array(y), **options).compute()

    assert dot([2**62, 2**62, -(2**62), -(2**62), 5], [2**62, 8, 2**62, 8, 7]) == 35
    assert dot([100, 100, -100], [1, 1, 1], dtype=np.int8) == 100
    with pytest.raises(OverflowError, match="int64"):
        dot([2**62] * 3, [1] * 3)


def test_float16_is_rounded_once():
    a, b = values(seeded(), "f2", 9, 300), values(seeded(1), "f2", 300, 5)
    assert_allclose(
        lgd.matmul(da.from_array(a, 7), b, bias=0.5).compute(),
        lg.matmul(a, b, bias=0.5),
        1e-3,
        strict=True,
    )
    assert (
        lgd.matmul(da.from_array(np.float16([2048, 1, 1]), 1), np.ones(3, "f2")).compute() == 2050
    )


def test_it_is_lazy_and_checks_its_arguments_at_once():
    x = da.ones((10**6, 10**6), dtype=np.int8, chunks=10**5)
    assert lgd.matmul(x, x.T).shape == x.shape
    with pytest.raises(ValueError, match="has K ="):
        lgd.matmul(x, x[1:])
    with pytest.raises(TypeError, match="takes no 'out'"):
        lgd.matmul(x, x, out=x)


def deadly(block, marker, block_id=None):
    """Kills its worker once, in the middle of the work."""
    if block_id == (1, 8) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 9)
    return block


def own_threads():
    from lowgemm.cpu.runtime import pool

    return pool._pool().workers


@linux_only
@pytest.mark.filterwarnings("ignore")
def test_on_a_cluster_that_loses_a_worker(monkeypatch, tmp_path):
    distributed = originals.module("distributed")
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    a, b = values(seeded(), np.uint8, 600, 4000), values(seeded(1), np.int8, 4000, 300)
    options = {"a_zero": 120, "bias": b[0], "output": lg.Requantize(np.full(300, 1e-4))}
    lazy = lgd.matmul(
        da.from_array(a, (200, 250)).map_blocks(deadly, tmp_path / "killed", dtype=a.dtype),
        b,
        **options,
    )
    settings = {"host": "127.0.0.1", "dashboard_address": None, "env": {"LOWGEMM_NUM_THREADS": "4"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        with distributed.Client(cluster) as client:
            before = set(client.run(os.getpid).values())
            assert_array_equal(
                client.compute(lazy).result(120), lg.matmul(a, b, **options), strict=True
            )
            assert len(before - set(client.run(os.getpid).values())) == 1
            assert not any(client.run(own_threads).values())
