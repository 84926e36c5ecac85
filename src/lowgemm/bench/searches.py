"""Jobs that find the ten nearest rows. Their shapes are (queries, rows, depth)."""

from __future__ import annotations

import numpy as np

import lowgemm as lg
from lowgemm.bench import peers
from lowgemm.bench.case import Case, as_floats, integers, then
from lowgemm.bench.peers import Contender, module
from lowgemm.model.formats import Array

_NEAREST = 10


def _least(values: Array) -> Array:
    return np.sort(np.partition(values, _NEAREST)[:, :_NEAREST])


def dot(q: int, n: int, k: int) -> Case:
    queries, corpus = integers(np.int8, q, k), integers(np.int8, n, k)

    def faiss(quantized: bool) -> Contender:
        library, floats = module("faiss"), queries.astype(np.float32)
        index = library.IndexFlatIP(k)
        if quantized:
            kind = library.ScalarQuantizer.QT_8bit_direct_signed
            index = library.IndexScalarQuantizer(k, kind, library.METRIC_INNER_PRODUCT)
        index.add(corpus.astype(np.float32))
        return lambda: index.search(floats, _NEAREST)[0]

    others = {
        "torch": lambda: then(
            peers.torch_int8(queries, corpus.T), lambda c: c.topk(_NEAREST).values
        ),
        "faiss": lambda: faiss(quantized=False),
        "faiss_int8": lambda: faiss(quantized=True),
        "numkong": lambda: then(
            peers.numkong_dots(corpus, queries), lambda c: -_least(-np.asarray(c).T)
        ),
    }
    expected = -_least(-as_floats(queries, corpus.T)())
    return Case(
        lambda: lg.topk(queries, corpus, _NEAREST)[0], others, expected, q * n * k, (q + n) * k
    )


def hamming(q: int, n: int, bits: int) -> Case:
    queries, corpus = (integers(np.uint8, rows, bits // 8) for rows in (q, n))

    def faiss() -> Contender:
        index = module("faiss").IndexBinaryFlat(bits)
        index.add(corpus)
        return lambda: index.search(queries, _NEAREST)[0]

    def usearch() -> Contender:
        library, settings = module("usearch.index"), {"exact": True, "dtype": "b1"}
        arguments = corpus, queries, _NEAREST, library.MetricKind.Hamming
        return lambda: (
            library.search(*arguments, threads=lg.get_num_threads(), **settings).distances
        )

    words = [x.view(np.uint64) for x in (queries, corpus)]
    expected = np.vstack([_least(np.bitwise_count(words[1] ^ x).sum(1)[None]) for x in words[0]])
    return Case(
        lambda: lg.topk(queries, corpus, _NEAREST, metric="hamming")[0],
        {"faiss": faiss, "usearch": usearch},
        expected,
        q * n * bits / 8,  # counting a byte's bits as one product
        queries.size + corpus.size,
    )
