"""Searches that keep their set-up, which takes longer than scanning a few megabytes.

One serves all later searches with the same types, queries' shape, k and metric, over any number of
rows that it has room for. It keeps no values from one call to the next.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lowgemm.api.candidates import Heaps, context_for
from lowgemm.api.multiply import run
from lowgemm.api.scoring import ON_BITS, Rows, Scoring
from lowgemm.cpu.binding import search
from lowgemm.cpu.runtime import pool
from lowgemm.model.formats import BITS, Array

MOST_ROWS = 1 << 18  # of a corpus that is searched in one product
MOST_BYTES = 16 << 20  # with norms, which then leave the rows in cache for the product
_MOST_GATHERED = 1 << 19  # bytes of rows that a filter keeps, which take 50 us to copy
_MOST_RESULTS = 1024
# Up to these bytes of rows for all queries, a second thread would only fill a second set of heaps.
_MOST_ALONE = 3 << 20
_MOST_DEPTH = (1 << 13) - 1  # so that no values can overflow
_MOST_KEPT = 32

_kept: dict[Any, _Search] = {}


@functools.cache
def row_numbers() -> Array:
    return np.arange(MOST_ROWS, dtype=np.int32)


def kind_of(queries: Any, corpus: Any, k: Any, metric: Any) -> Any:
    """None for arguments that have to be converted."""
    if type(queries) is type(corpus) is np.ndarray and type(k) is int and type(metric) is str:
        arrays = queries.shape, queries.dtype, corpus.shape[1:], corpus.dtype
        return arrays, k, metric, pool.get_limit()
    return None


def repeat(kind: Any, queries: Array, corpus: Array, where: Any) -> tuple[Array, Array] | None:
    """The results, or None if no search of this kind has been kept that can take these rows."""
    if kind not in _kept:
        return None
    if where is not None:
        if type(where) is not np.ndarray or (where.dtype, where.shape) != (bool, corpus.shape[:1]):
            return None
        if np.count_nonzero(where) * corpus.shape[1] > _MOST_GATHERED:
            return None
        [allowed] = where.nonzero()
        results = repeat(kind, queries, corpus.take(allowed, 0), None)
        return results and (results[0], allowed[results[1]])
    if not (kept := _kept.pop(kind, None)):  # out of reach of other threads while it runs
        return None
    results = kept(queries, corpus) if 0 < len(corpus) <= kept.room else None
    _kept[kind] = kept
    return results


def keep(kind: Any, scoring: Scoring, queries: Rows, corpus: Rows, k: int, rows: int) -> None:
    """After the checks of a search that has `rows` to choose from, if it is small enough."""
    asked, depth = queries.values.shape
    most = min(MOST_ROWS, MOST_BYTES // max(depth, 1))
    room = min(2 * rows, most)
    k = min(k, room)
    is_small = 0 < rows <= most and 0 < asked * k <= _MOST_RESULTS and 0 < depth <= _MOST_DEPTH
    if is_small and not scoring.is_real and rows > getattr(_kept.get(kind), "room", 0):
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[kind] = _Search(scoring, asked, corpus, k, room)


class _Search:
    def __init__(self, scoring: Scoring, asked: int, corpus: Rows, k: int, room: int) -> None:
        self.scoring, self.room, self.heaps = scoring, room, Heaps(asked, k, pool.get_limit())
        self.bits = BITS.dtype if scoring.metric in ON_BITS else None
        terms = scoring.terms("corpus", corpus.take(slice(1)))
        arrays = {name: x.copy() for name, x in scoring.query_terms.items()}
        arrays |= {name: np.empty(room, x.dtype) for name, x in terms.items()}
        arrays["index"] = row_numbers()[:room]
        self.whole = self.stage = self.heaps.stage(scoring.operations, 0, arrays)
        self.rows = room  # that `stage` has

    def __call__(self, queries: Array, corpus: Array) -> tuple[Array, Array]:
        heaps, rows, shape = self.heaps, len(corpus), (*queries.shape[:-1], self.heaps.k)
        if rows != self.rows:  # the arrays of the corpus are those with one axis
            self.stage = self.whole.with_parameters(lambda x: x[:rows] if x.ndim == 1 else x)
            self.rows = rows
        queries, stage = queries if queries.ndim > 1 else queries[None], self.stage
        if self.bits is not None:
            queries, corpus = queries.view(self.bits), corpus.view(self.bits)
        self.scoring.refill(stage.parameters, queries, corpus)
        context = context_for(1) if queries.size * rows <= _MOST_ALONE else heaps.context
        run(context, queries, corpus.T, None, 0, 0, None, stage, None, "wrap", False, None)
        ranks, indices = np.empty(shape, np.int32), np.empty(shape, np.int64)
        search.drainer()(heaps.records, heaps.thresholds, ranks, indices)
        if rows < heaps.k:
            ranks, indices = ranks[..., :rows].copy(), indices[..., :rows].copy()
        return self.scoring.scores(ranks), indices
