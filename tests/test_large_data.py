"""Symmetric products, streaming, interrupts and progress."""

import signal
import time
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from support import check, kernels_of, placed, posix_only, run, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.cpu import backend

TILED = [
    k for family in ("int8", "int16", "float32") for k in kernels_of(family) if k.method == "tiled"
]


def is_mirrored(a, b, **options):
    plan = lg.plan(a, b, **options)
    return plan.kernel.schedule(plan.kernel.oriented(plan.problem)[0]).mirror is not None


@pytest.mark.parametrize("kernel", TILED, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_gram_matrix_is_one_mirrored_triangle(kernel, threads):
    lg.set_num_threads(threads)
    rng, dtype = seeded(kernel.name), kernel.dot.name.removesuffix("_half")
    for shape, layout in [
        ((131, 300), "rows"),
        ((2, 300, 140), "columns"),
        ((150, 2500), "strided"),
    ]:
        x = placed(
            rng.integers(-128, 128, shape).astype(dtype) * (200 if dtype == "int16" else 1), layout
        )
        x = x / 16 if dtype == "float32" and shape[-1] > 1000 else x
        assert is_mirrored(x, x.mT, kernel=kernel)
        expected = reference.matmul(x, x.mT)
        result = run(kernel, x, x.mT, placed(np.zeros_like(expected)))
        assert_allclose(result, expected, rtol=1e-5 * (dtype == "float32"), atol=dtype == "float32")
        assert_array_equal(result, result.mT)


def test_only_a_symmetric_result_is_mirrored():
    rng, kernel = seeded(), TILED[0]
    x, line = values(rng, np.uint8, 300, 300), values(rng, np.int8, 300)
    for options, symmetric in [
        ({"a_zero": 3, "b_zero": 3, "bias": 9, "output": lg.Requantize(1e-5)}, True),
        ({"dtype": np.int64}, True),
        ({"a_zero": 3, "b_zero": 4}, False),
        ({"a_zero": 3}, False),
        ({"a_zero": line[:, None], "b_zero": line[::-1]}, False),
        ({"bias": line}, False),
        ({"output": lg.Dequantize(line)}, False),
    ]:
        assert is_mirrored(x, x.T, kernel=kernel, **options) == symmetric
        check(kernel, x, x.T, **options)
    for a, b in [(x, x), (x, x.T.view(np.int8)), (x[:290], x.T), (x, x.copy().T)]:
        assert not is_mirrored(a, b, kernel=kernel)
        assert_array_equal(lg.matmul(a, b), reference.matmul(a, b))
    out = values(rng, np.int16, 300, 300).astype(np.int32)
    expected = reference.matmul(x, x.T, bias=out)
    assert_array_equal(lg.matmul(x, x.T, out=out, accumulate=True), expected)


def test_deep_memmaps_go_in_slices_and_are_never_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "_SLICE_BYTES", 4 << 20)
    lg.set_num_threads(1)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int8, (130, 200_000))
    x[:] = seeded().integers(0, 3, x.shape, np.int8)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.int32, (130, 130))
    expected = np.float32(x) @ np.float32(x).T + 5
    for b, wanted in [(x.T, expected), (x[::-1].T, expected[:, ::-1])]:
        lg.matmul(x, b, bias=5, out=out)
        tracemalloc.start()
        assert_array_equal(lg.matmul(x, b, bias=5, out=out), wanted)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
        tracemalloc.stop()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_very_tall_product_goes_block_of_rows_by_block_of_rows(threads):
    lg.set_num_threads(threads)
    a, b = values(seeded(), np.int8, 9000, 9), values(seeded(1), np.int8, 9, 2100)
    assert_array_equal(lg.matmul(a, b), np.float32(a) @ np.float32(b))


def endless(*shape):
    """Contiguous along its rows, and in no memory."""
    return np.broadcast_to(np.ones(shape[-1], np.int8), shape)


@posix_only
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "call",
    [
        lambda: lg.matmul(endless(6000, 10**6), endless(10**6, 6000), overflow="wrap"),
        lambda: lg.matmul(
            endless(2, 10**7), endless(10**7, 10**5), output=lg.Blend(), overflow="wrap"
        ),
        lambda: lg.matmul(
            endless(10**6, 10**7), endless(10**7), output=lg.Blend(), overflow="wrap"
        ),
        lambda: lg.topk(endless(9000, 30000), endless(10**6, 30000), 1),
        lambda: lg.matmul(sliding_window_view(np.ones(10**7, np.int64), 10**6), endless(10**6)),
        lambda: lg.matmul(endless(6000, 140_000), endless(140_000, 6000), output=lg.Blend()),
        lambda: lg.matmul(endless(6000, 140_000), endless(140_000, 6000)),
        lambda: lg.matmul(sliding_window_view(np.ones(10**7, np.int8), 10**6), endless(10**6)),
        lambda: lg.matmul(
            np.broadcast_to(np.tile([2**62, -(2**62)], 5000), (2000, 10_000)),
            np.broadcast_to(2**62, (10_000, 2000)),
        ),
    ],
    ids=["tiled", "sweep", "dots", "topk", "scan", "check", "slices", "long rows", "settling"],
)
def test_an_interrupt_ends_a_long_call_and_leaves_the_library_usable(call, threads):
    lg.set_num_threads(threads)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.6, 0.2):  # the first try also compiles
            signal.setitimer(signal.ITIMER_REAL, delay)
            start = time.perf_counter()
            with pytest.raises(KeyboardInterrupt):
                call()
        assert time.perf_counter() - start < delay + 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert (lg.matmul(endless(500, 500), endless(500, 500)) == 500).all()


def test_progress_is_shown_while_the_call_runs(capsys, monkeypatch):
    from tqdm import tqdm

    seen, update = [], tqdm.update
    monkeypatch.setattr(
        tqdm, "update", lambda bar, n: (update(bar, n), seen.append(bar.n / bar.total))
    )
    lg.set_num_threads(1)
    result = lg.matmul(
        endless(3000, 30000), endless(30000, 3000), progress=True, kernel="int8_tiled"
    )
    assert (result == 30000).all()
    assert 0 < seen[0] < 1
    assert seen == sorted(seen)
    assert "100%" in capsys.readouterr().err
