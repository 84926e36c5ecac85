import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, placed, seeded, values

import lowgemm as lg
from lowgemm import reference
from lowgemm.api import repeated_search
from lowgemm.api import topk as module

every_metric = pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])


def check(queries, corpus, k, metric, prepare=lambda corpus: corpus):
    actual = lg.topk(queries, prepare(corpus), k, metric=metric)
    expected = reference.topk(queries, corpus, k, metric)
    for got, wanted in zip(actual, expected, strict=True):
        assert_array_equal(got, wanted, strict=True)


@every_metric
@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.uint8, np.int8), (np.bool_, np.uint8)])
def test_any_size_and_layout(metric, types):
    rng = seeded(metric, str(types))
    for q, k in itertools.product((1, 3, 17, 70), (1, 10, 500)):
        n, depth = rng.integers(1, (400, 150))
        queries = placed(values(rng, types[0], q, depth), rng.choice(LAYOUTS))
        corpus = placed(values(rng, types[1], n, depth), rng.choice(LAYOUTS[:3]))
        check(queries, corpus, k, metric)
        check(queries, corpus, k, metric, lambda corpus: lg.pack(corpus.T))
    check(queries, corpus[: depth + 1], 3, metric, np.ndarray.tolist)


@every_metric
@pytest.mark.parametrize("q", [1, 40])
def test_ties_zero_vectors_threads_and_chunks(metric, q, monkeypatch):
    monkeypatch.setattr(module, "MOST_ROWS", 7001)
    rng = seeded(q)
    queries, corpus = (
        rng.integers(-1, 2, shape, np.int8).repeat(40, 1) for shape in ((q, 4), (20_000, 4))
    )
    queries[1:2] = 0
    for threads in (1, 2, 5):
        lg.set_num_threads(threads)
        check(queries, corpus, 300, metric)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2", "hamming", "jaccard"])
def test_a_small_search_that_is_repeated_sees_new_values(metric):
    rng = seeded(metric)
    for (q, n, k), layout in itertools.product([(1, 100, 10), (5, 7, 9), (3, 900, 1)], LAYOUTS):
        queries, corpus = (placed(values(rng, np.uint8, size, 21), layout) for size in (q, n))
        check(queries, corpus, k, metric)
        one = lg.topk(queries[0], corpus, k, metric=metric)
        assert_array_equal(one[1], reference.topk(queries, corpus, k, metric)[1][0], strict=True)
    assert any(metric in kind for kind in repeated_search._kept)


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2", "hamming", "jaccard"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_repeated_search_takes_other_numbers_of_rows_and_filters(metric, threads, monkeypatch):
    lg.set_num_threads(threads)
    rng = seeded(metric)
    queries, corpus = (rng.integers(0, 4, (size, 64), np.uint8) for size in (9, 30_000))
    lg.topk(queries, corpus[:20_000], 10, metric=metric)
    monkeypatch.setattr(module, "_sides", None)  # which any other search needs
    for rows, share in [(30_000, 1), (3, 1), (30_000, 0.1), (500, 0.01), (10, 1), (30_000, 1)]:
        where = None if share == 1 else rng.random(rows) < share
        allowed = np.arange(rows) if where is None else np.flatnonzero(where)
        scores, indices = lg.topk(queries, corpus[:rows], 10, metric=metric, where=where)
        expected = reference.topk(queries, corpus[allowed], 10, metric)
        assert_array_equal(scores, expected[0], strict=True)
        assert_array_equal(indices, allowed[expected[1]], strict=True)


@pytest.mark.parametrize(("order", "count"), [("big", 64), ("big", 61), ("little", 64)])
def test_hamming_on_bits(order, count):
    data = values(seeded(), np.uint8, 500, 8)
    corpus = lg.Bits(data, 1, count=count, order=order)
    plain = np.packbits(np.asarray(corpus), 1)
    for queries in (plain[:3], corpus[:3]):
        found = lg.topk(queries, corpus, 5, metric="hamming")
        assert_array_equal(found, reference.topk(plain[:3], plain, 5, "hamming"))


@every_metric
def test_empty_inputs_and_one_query(metric):
    x = values(seeded(), np.int8, 5, 7)
    for queries, corpus, k in [(x[:0], x, 2), (x, x[:0], 2), (x, x, 0), (x[:, :0], x[:, :0], 2)]:
        check(queries, corpus, k, metric)
    assert_array_equal(lg.topk(x[3], x, 2, metric=metric)[1], lg.topk(x, x, 2, metric=metric)[1][3])


def test_the_scores_never_exist_as_a_matrix(tmp_path):
    corpus = np.lib.format.open_memmap(tmp_path / "corpus.npy", "w+", np.int8, (200_000, 32))
    corpus[:] = values(seeded(), np.int8, *corpus.shape)
    lg.set_num_threads(1)
    queries = np.array(corpus[::1000])
    lg.topk(queries, corpus, 1, metric="l2")
    tracemalloc.start()
    scores, indices = lg.topk(queries, corpus, 1, metric="l2")
    assert tracemalloc.get_traced_memory()[1] < 200 * 200_000 * 4 / 20
    tracemalloc.stop()
    assert not scores.any()
    assert_array_equal(indices[:, 0], np.arange(0, 200_000, 1000))


def test_scores_at_the_limit_of_int32():
    x = np.int8([[-128], [127]]).repeat(33025, 1)
    check(x, x, 2, "l2")
    with pytest.raises(OverflowError, match="K = 66050"):
        lg.topk(np.tile(x, 2), np.tile(x, 2), 2, metric="l2")
    check(np.tile(x // 8, 5), np.tile(x // 8, 5), 2, "l2")


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_packed_bits(metric):
    rng = seeded(metric)
    for q, k in itertools.product((1, 3, 70), (1, 10, 500)):
        n, depth = rng.integers(1, (3000, 150))
        queries, corpus = (placed(values(rng, np.uint8, size, depth)) for size in (q, n))
        queries[0] = corpus[-1] = 0
        check(queries, corpus, k, metric)
    for depth, layout in itertools.product((4, 7, 8, 16, 32), LAYOUTS[:3]):  # hashes
        corpus = placed(values(rng, np.uint8, 5003, depth), layout)
        check(corpus[:1], corpus, 10, metric)


@every_metric
@pytest.mark.parametrize("k", [5, 900])
@pytest.mark.parametrize("symmetric", [True, False])
def test_floats_and_scales_score_the_real_values(metric, k, symmetric):
    rng = seeded(metric, k)
    queries, corpus = (values(rng, np.float32, size, 70) for size in (7, 3000))
    corpus *= np.exp(rng.uniform(-3, 3, (3000, 1)))
    corpus[5] = 0
    by_row = [lg.quantize(x, axis=0, symmetric=symmetric) for x in (queries, corpus)]
    whole = lg.quantize(corpus, symmetric=symmetric, signed=False)
    packed = lg.pack(by_row[1].values.T)
    for q, c in [(queries, by_row[1]), by_row, (by_row[0].values, whole), (queries, packed)]:
        scores, indices = lg.topk(q, c, k, metric=metric)
        ranked, order = reference.topk(q, np.asarray(c).T if c is packed else c, 3000, metric)
        close = {"rtol": 1e-5, "atol": 1e-5 * np.median(abs(ranked)), "strict": True}
        assert_allclose(scores, ranked[:, :k], **close)
        by_index = np.take_along_axis(ranked, order.argsort(), 1)
        assert_allclose(scores, np.take_along_axis(by_index, indices, 1), **close)


@pytest.mark.parametrize("metric", ["dot", "cosine", "hamming"])
@pytest.mark.parametrize("share", [0, 0.001, 0.03, 0.1, 0.9])
def test_where(metric, share, monkeypatch):
    monkeypatch.setattr(module, "MOST_ROWS", 301)
    rng = seeded(metric, share)
    queries, corpus = (rng.integers(0, 4, (size, 24), np.uint8) for size in (5, 9000))
    where, forms = rng.random(9000) < share, [corpus]
    if metric != "hamming":
        forms += [lg.pack(corpus.T), lg.Bits(corpus[:, ::2] << 4 | corpus[:, 1::2], 4)]
    for form, k in itertools.product(forms, (3, 20, 2000)):
        found = lg.topk(queries, form, k, metric=metric, where=where)
        for got, wanted in zip(
            found, reference.topk(queries, corpus, k, metric, where), strict=True
        ):
            assert_array_equal(got, wanted, strict=True)


X = np.ones((3, 4), np.int8)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, X.T, 1), {}, ValueError, r"\(3, 4\) and \(4, 3\)"),
        ((X, np.float32(X), 1), {}, TypeError, "corpus must have type int8, uint8 or bool"),
        ((X, lg.pack(X), 1), {}, ValueError, r"got \(3, 4\).*pack\(corpus\.T\)"),
        ((X, lg.pack(np.int16(X.T)), 1), {}, TypeError, "corpus must have type int8"),
        ((X, X, 1), {"where": [0, 2, 1]}, ValueError, "where must be a bool for each"),
        ((X * np.nan, X, 1), {}, ValueError, "queries must be finite"),
        ((X * 1.0, X, 1), {"metric": "hamming"}, TypeError, "rows of packed bits"),
        ((X, lg.quantize(X, axis=1), 1), {}, ValueError, "a scale for each row"),
        ((X, X, -1), {}, ValueError, "k must not be negative"),
        ((X, X, 1), {"metric": "l1"}, ValueError, "metric must be one of"),
        ((X, np.broadcast_to(X[0], (2**32, 4)), 1), {}, ValueError, "over the limit"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        lg.topk(*arguments, **options)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("width", [128, 139, 512])
def test_long_rows_of_bits_that_start_anywhere_in_a_cache_line(metric, width):
    rng = seeded(width)
    for start, rows, count in [(1, 200, 1), (16, 200, 3), (37, 1, 8), (48, 3, 8)]:
        data = values(rng, np.uint8, (rows + count) * width + 128)
        both = data[start - data.ctypes.data % 64 + 64 :][: (rows + count) * width]
        queries, corpus = np.split(both.reshape(-1, width), [count])
        found = lg.topk(queries, corpus, 5, metric=metric)
        assert_array_equal(found, reference.topk(queries, corpus, 5, metric))
