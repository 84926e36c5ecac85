"""Search by the sign bits of MiniLM embeddings, and rescore the best in int8, beside Faiss.

Needs `pip install faiss-cpu`, and what `sentences.py` needs.
"""

import timeit

import numpy as np
from sentences import embed, recall, sentences

import lowgemm as lg

import faiss  # isort: skip  (after torch: both bring an OpenMP runtime)

K, SHORTLIST = 10, 40
corpus, queries = embed(sentences), embed(sentences[::20])
corpus_bits, query_bits = (np.packbits(x > 0, 1) for x in (corpus, queries))
corpus8 = lg.quantize(corpus, axis=0)


def rescored(shortlist):
    candidates = corpus8.values[shortlist]  # (queries, shortlist, K), one product for each query
    scores = lg.matmul(candidates, queries[:, :, None])[..., 0] * corpus8.scale[shortlist, 0]
    return np.take_along_axis(shortlist, np.argsort(-scores)[:, :K], 1)


index = faiss.IndexBinaryFlat(corpus.shape[1])
index.add(corpus_bits)
faiss.omp_set_num_threads(1)
lg.set_num_threads(1)
searches = {
    "Faiss": lambda: index.search(query_bits, SHORTLIST)[1],
    "lowgemm": lambda: lg.topk(query_bits, corpus_bits, SHORTLIST, metric="hamming")[1],
}

print(f"{len(queries)} queries in {len(corpus)} sentences of {corpus_bits.shape[1]} bytes")
for name, search in searches.items():
    found = search()
    by_bits, by_bytes = (recall(x, queries, corpus) for x in (found[:, :K], rescored(found)))
    seconds = min(timeit.repeat(search, number=1, repeat=50))
    print(f"{name:8} {1e3 * seconds:6.2f} ms  recall@{K} {by_bits:.3f}, rescored {by_bytes:.3f}")
