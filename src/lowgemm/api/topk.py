"""`topk`: exact nearest neighbours among 8-bit vectors, with no matrix of scores."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.multiply import run
from lowgemm.api.packed import Packed
from lowgemm.cpu.binding import progress as bars
from lowgemm.cpu.epilogue.top import HEADER
from lowgemm.cpu.operands.norms import squared_norms
from lowgemm.cpu.runtime import pool
from lowgemm.model import formats
from lowgemm.model.arguments import as_array, count, one_of
from lowgemm.model.call import Call, Context
from lowgemm.model.epilogue import Operation
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import BOOL, F32, F64, I8, I32, U8, Array
from lowgemm.model.labels import check_labels
from lowgemm.model.ranges import Range
from lowgemm.model.stages import Stage

_MAX_ROWS = 2**32 - 1
_CHUNK_ROWS = 1 << 18
_CHUNK_BYTES = 16 << 20  # with norms, which then leave the chunk in cache for the product
_HEAP_BYTES = 128 << 20  # beyond one thread's; fewer threads run if k is that large
_INT32 = np.dtype(np.int32)

# From a dot product to what is ranked. The terms are squared norms, or inverse norms.
_SCORING = {
    "dot": [],
    "cosine": [
        Operation("convert", option=F64),
        Operation("multiply", ("query_term",)),
        Operation("multiply", ("corpus_term",)),
        Operation("convert", option=F32),
    ],
    "l2": [Operation("distance", ("query_term", "corpus_term"))],
}
_KEEPING = Operation("top", ("threshold", "heap", "index"))


@functools.cache
def _context(threads: int) -> Context:
    return Context({}, max_threads=threads)


@functools.cache
def _row_numbers(count: int) -> Array:
    return np.arange(count, dtype=np.int32)


def topk(
    queries: npt.ArrayLike,
    corpus: npt.ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    progress: bool = False,
) -> tuple[Any, Any]:
    """Each query's `k` best rows of the corpus, as `(scores, indices)`, best first.

    Of equal scores, the lower index comes first. Both results have the shape (Q, min(k, N)).

    Args:
        queries: 8-bit, of shape (Q, K), or one query of shape (K,).
        corpus: 8-bit, of shape (N, K). It may be a memmap, or `pack(corpus.T)`.
        metric: "dot", the greatest first; "l2", the squared distance, the least first; or "cosine".
            The first two are exact int32. Cosines are float32, and 0 for a zero vector.
        progress: Show a progress bar.
    """
    one_of("metric", metric, tuple(_SCORING))
    given, columns = _matrices(queries, corpus)
    rows, total = np.atleast_2d(given), columns.shape[1]
    k = min(count("k", k), total)
    _check_overflow(rows, columns, metric)

    threads = min(pool.get_limit(), 1 + _HEAP_BYTES // max(8 * len(rows) * k, 1))
    records = np.full((len(rows), HEADER + threads * k), np.iinfo(np.int64).min)
    records[:, 0] = k
    heaps = records.ctypes.data + np.arange(len(rows))[:, None] * records.strides[0]
    state: dict[str, Any] = {"threshold": np.full((len(rows), 1), -(2**31), _INT32), "heap": heaps}
    if metric != "dot":
        state["query_term"] = _term(metric, squared_norms(rows))[:, None]
    with bars.bar(rows.size * total) if progress else contextlib.nullcontext():
        for first, chunk in _chunks(columns, metric) if k and len(rows) else ():
            records[:, 1], size = first, chunk.shape[1]
            shared = size <= _CHUNK_ROWS
            index = _row_numbers(_CHUNK_ROWS)[:size] if shared else np.arange(size, dtype=_INT32)
            if metric != "dot":
                state["corpus_term"] = _term(metric, _column_norms(chunk))
            stage = Stage([*_SCORING[metric], _KEEPING], I32, **state, index=index)
            run(_context(threads), *Call(rows, chunk, output=stage, overflow="wrap"))
            bars.reach(rows.size * (first + size))

    best = np.sort(records[:, HEADER:])[:, : -k - 1 : -1].reshape(*given.shape[:-1], k)
    results = _scores(metric, (best >> 32).astype(_INT32)), ~best & 0xFFFFFFFF
    torch = sys.modules.get("torch")
    if torch and isinstance(queries, torch.Tensor):
        return torch.from_numpy(results[0]), torch.from_numpy(results[1])
    return results


def _matrices(queries: Any, corpus: Any) -> tuple[Array, Any]:
    """The queries, and the corpus as columns."""
    rows = _as_bytes("queries", queries)
    packed = isinstance(corpus, Packed)
    check_labels("K", queries=(queries, -1), corpus=(corpus, 0 if packed else -1))
    if packed and corpus.shape[:1] != rows.shape[-1:]:
        raise ValueError(
            f"a packed corpus must have shape (K, N), with the K of the queries {rows.shape}; "
            f"got {corpus.shape}. For a corpus of rows, pass pack(corpus.T)"
        )
    if packed and corpus.is_cuda:
        raise ValueError("corpus is on a GPU, but topk runs on the host")
    columns = _checked_bytes("corpus", corpus) if packed else _as_bytes("corpus", corpus).T
    if rows.ndim not in (1, 2) or columns.ndim != 2 or rows.shape[-1] != columns.shape[0]:
        raise ValueError(
            f"queries and corpus must have shapes (Q, K) and (N, K), "
            f"got {rows.shape} and {columns.shape[::-1]}"
        )
    if columns.shape[1] > (2**31 - 1 if isinstance(columns, Packed) else _MAX_ROWS):
        raise ValueError(
            f"corpus has {columns.shape[1]} rows, "
            "over the limit of 2**32 - 1, or 2**31 - 1 if packed"
        )
    return rows, columns


def _as_bytes(name: str, given: Any) -> Any:
    array = as_array(name, given)
    if isinstance(given, list | tuple) and array.dtype == np.int64:
        for format in filter(Range.of_values(array).fits, (I8, U8)):
            return array.astype(format.dtype)
    return _checked_bytes(name, array)


def _checked_bytes(name: str, array: Any) -> Any:
    if formats.find(array.dtype) not in (BOOL, I8, U8):
        raise TypeError(
            f"{name} must have type int8, uint8 or bool, got {array.dtype}; see lowgemm.quantize"
        )
    return array


def _check_overflow(rows: Array, columns: Any, metric: str) -> None:
    def fits(x: Range, y: Range) -> bool:
        term = x.minus(y).times(x.minus(y)) if metric == "l2" else x.times(y)
        return bool(term.magnitude * rows.shape[1] < 2**31)

    if not fits(*(Range.of_format(formats.of(x)) for x in (rows, columns))):
        held = getattr(columns, "held", columns)
        values = getattr(held, "values", None) or Range.of_values(held)
        if not fits(Range.of_values(rows), values):
            raise OverflowError(
                f"with K = {rows.shape[1]} and these values, a score may not fit int32"
            )


def _chunks(columns: Any, metric: str) -> Iterator[tuple[int, Any]]:
    if isinstance(columns, Packed):
        yield 0, columns
        return
    depth, total = columns.shape
    cached = min(max(_CHUNK_BYTES // max(depth, 1), 256), _CHUNK_ROWS)
    step = _CHUNK_ROWS if metric == "dot" else cached
    for first in range(0, total, step):
        yield first, columns[:, first : first + step]


def _column_norms(columns: Any) -> Array:
    if not isinstance(columns, Packed):
        return squared_norms(columns.T)
    if "_norms" not in vars(columns):  # it is immutable, so they are worked out once
        columns._set(_norms=squared_norms(np.asarray(columns).T))
    norms: Array = vars(columns)["_norms"]
    return norms


@standard_floats()
def _term(metric: str, squares: Array) -> Array:
    if metric == "l2":
        return squares.astype(_INT32)  # wrapping, as the sum does until it ends in range
    return np.divide(1, np.sqrt(squares), out=np.zeros(len(squares)), where=squares > 0)


def _scores(metric: str, ranks: Array) -> Array:
    if metric == "cosine":
        return np.asarray((ranks ^ ((ranks >> 31) & 0x7FFFFFFF)).view(np.float32))
    return -ranks if metric == "l2" else ranks
