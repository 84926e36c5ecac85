"""`topk`: exact nearest neighbours, with no matrix of all scores."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import repeated_search
from lowgemm.api.bits import Bits
from lowgemm.api.candidates import Heaps, Lists, lists_are_quicker
from lowgemm.api.multiply import run
from lowgemm.api.packed import Packed
from lowgemm.api.repeated_search import MOST_BYTES, MOST_ROWS, row_numbers
from lowgemm.api.scoring import METRICS, ON_BITS, Rows, Scoring
from lowgemm.cpu.binding import progress as bars
from lowgemm.cpu.runtime import pool
from lowgemm.model import formats
from lowgemm.model.arguments import as_array, count, one_of
from lowgemm.model.formats import BITS, BOOL, I8, U8, Array
from lowgemm.model.labels import check_labels
from lowgemm.model.quantized import Quantized, float32_range
from lowgemm.model.ranges import Range

_MAX_ROWS = 2**32 - 1
_COPY_BYTES = 2 << 20  # of a chunk that is gathered or unpacked
# From under one row in this many, the rows that a filter keeps are gathered first. A packed row
# shares each of its cache lines with 15 others.
_SPARSE, _SPARSE_IF_PACKED = 3, 25


def topk(
    queries: npt.ArrayLike | Quantized,
    corpus: npt.ArrayLike | Quantized,
    k: int,
    *,
    metric: str = "dot",
    where: npt.ArrayLike | None = None,
    progress: bool = False,
) -> tuple[Any, Any]:
    """Each query's `k` best rows of the corpus, as `(scores, indices)`, best first.

    Of equal scores, the lower index comes first. Both results have the shape (Q, min(k, N)).

    Args:
        queries: 8-bit, floats or `Quantized`, of shape (Q, K); or one query of shape (K,).
        corpus: 8-bit or `Quantized`, of shape (N, K). It may be a memmap, `Bits` or
            `pack(corpus.T)`. A `Quantized` has one scale, or one for each row.
        metric: "dot" or "cosine", the greatest first; or "l2", the squared distance, the least
            first. On uint8 rows of packed bits: "hamming", the least first, or "jaccard". Scores
            are exact int32 where they are whole numbers, and else float32.
        where: A bool for each row of the corpus. Only rows for which it holds are searched.
        progress: Show a progress bar.
    """
    kind = None if progress else repeated_search.kind_of(queries, corpus, k, metric)
    if kind and (found := repeated_search.repeat(kind, queries, corpus, where)):  # type: ignore[arg-type]
        return found
    one_of("metric", metric, METRICS)
    asking, searched, is_vector = _sides(queries, corpus, metric)
    is_whole = isinstance(searched.values, Packed)
    total, asked = searched.values.shape[is_whole], len(asking.values)
    allowed = None if where is None else _filter(where, total)
    eligible = total if allowed is None else int(np.count_nonzero(allowed))
    k, scoring = count("k", k), Scoring(metric, asking, searched)
    if kind:
        repeated_search.keep(kind, scoring, asking, searched, k, eligible)

    k = min(k, eligible)
    lists = lists_are_quicker(asked, eligible, k)
    lists |= scoring.floats_meet_zeros and metric == "l2"  # a stage has no room for heaps too
    best = Lists(asked, k) if lists and not is_whole else Heaps(asked, k, pool.get_limit())
    size, most = asking.values.size, int(min(best.most_rows, MOST_ROWS))
    with bars.bar(size * eligible) if progress else contextlib.nullcontext():
        done = 0
        for first, index, chunk in _chunks(searched, allowed, metric, most):
            _search(best, scoring, asking, chunk, first, index)
            bars.reach(size * (done := done + len(index)))

    keys = np.sort(best.keys())[:, : -k - 1 : -1]
    keys = keys[0] if is_vector else keys
    results = scoring.scores((keys >> 32).astype(np.int32)), ~keys & 0xFFFFFFFF
    torch = sys.modules.get("torch")
    if torch and isinstance(queries, torch.Tensor):
        return torch.from_numpy(results[0]), torch.from_numpy(results[1])
    return results


def _search(
    best: Heaps | Lists, scoring: Scoring, asking: Rows, chunk: Rows, first: int, index: Array
) -> None:
    if not (best.k and len(asking.values) and len(index)):
        return
    arrays = scoring.query_terms | scoring.terms("corpus", chunk) | {"index": index}
    stage = best.stage(scoring.operations, first, arrays)
    zeros: list[Any] = [0, 0]
    if not scoring.floats_meet_zeros:
        zeros[0] = 0 if asking.zero is None else asking.zero[:, None]
        zeros[1] = 0 if chunk.zero is None else chunk.zero
    columns = chunk.values if isinstance(chunk.values, Packed) else chunk.values.T
    options = (None, "wrap", False, None)
    best.add(run(best.context, asking.values, columns, None, *zeros, None, stage, *options))


def _chunks(
    corpus: Rows, allowed: Array | None, metric: str, most: int
) -> Iterator[tuple[int, Array, Rows]]:
    """The number of a first row; each row's after it, or -1 if it is left out; and those rows."""
    values = corpus.values
    packed = isinstance(values, Packed)
    total, depth = values.shape[:: -1 if packed else 1]
    sparse = _SPARSE_IF_PACKED if packed else _SPARSE
    gathers = allowed is not None and sparse * np.count_nonzero(allowed) < total
    if packed and not gathers:
        index = np.arange(values.shape[1], dtype=np.int32)
        yield 0, index if allowed is None else _marked(index, allowed), corpus
        return
    if gathers or isinstance(values, Bits) or metric not in ("dot", "hamming"):
        nbytes = _COPY_BYTES if gathers or isinstance(values, Bits) else MOST_BYTES
        most = min(max(nbytes // max(depth, 1), 256), most)
    step = 1 << 24 if gathers else most
    for first in range(0, total, step):
        rows = slice(first, min(first + step, total))
        if allowed is not None and gathers:
            kept = np.flatnonzero(allowed[rows]).astype(np.int32)
            for index in (kept[start : start + most] for start in range(0, len(kept), most)):
                yield first, index, _unpacked(corpus.take(index.astype(np.int64) + first))
        else:
            index = row_numbers()[: rows.stop - first]
            marked = index if allowed is None else _marked(index, allowed[rows])
            yield first, marked, _unpacked(corpus.take(rows))


def _marked(index: Array, allowed: Array) -> Array:
    """With -1 where a row is not allowed. `numpy.where` branches, and takes five times as long."""
    return index | (allowed.astype(np.int8) - 1)


def _unpacked(rows: Rows) -> Rows:
    return rows._replace(values=np.asarray(rows.values))


def _filter(where: Any, total: int) -> Array:
    allowed = as_array("where", where)
    if allowed.shape != (total,) or (total and allowed.dtype != np.bool_):
        raise ValueError(
            f"where must be a bool for each of the corpus's {total} rows, "
            f"got {allowed.dtype} of shape {allowed.shape}"
        )
    return allowed


def _sides(queries: Any, corpus: Any, metric: str) -> tuple[Rows, Rows, bool]:
    """The queries, the corpus, and whether the former are one vector."""
    packed = isinstance(corpus, Packed)
    check_labels("K", queries=(queries, -1), corpus=(corpus, 0 if packed else -1))
    if metric in ON_BITS and isinstance(corpus, Bits) and corpus.ndim == 2:
        corpus = corpus.as_packbits()
    if metric in ON_BITS and isinstance(queries, Bits):
        queries = np.packbits(np.asarray(queries), -1)
    asking, searched = _rows("queries", queries), _rows("corpus", corpus)
    asked, shape = asking.values.shape, searched.values.shape[:: -1 if packed else 1]
    if packed and shape[-1:] != asked[-1:]:
        raise ValueError(
            f"a packed corpus must have shape (K, N), with the K of the queries {asked}; "
            f"got {corpus.shape}. For a corpus of rows, pass pack(corpus.T)"
        )
    if packed and corpus.is_cuda:
        raise ValueError("corpus is on a GPU, but topk runs on the host")
    if len(asked) not in (1, 2) or len(shape) != 2 or asked[-1] != shape[1]:
        raise ValueError(
            f"queries and corpus must have shapes (Q, K) and (N, K), got {asked} and {shape}"
        )
    if shape[0] > (2**31 - 1 if packed else _MAX_ROWS):
        raise ValueError(
            f"corpus has {shape[0]} rows, over the limit of 2**32 - 1, or 2**31 - 1 if packed"
        )
    asking = asking._replace(values=asking.values.reshape(math.prod(asked[:-1]), asked[-1]))
    if metric in ON_BITS:
        return _as_bits("queries", asking), _as_bits("corpus", searched), len(asked) == 1
    _check_overflow(asking, searched, metric)
    return asking, searched, len(asked) == 1


def _rows(name: str, given: Any) -> Rows:
    if isinstance(given, Quantized):
        return Rows(_rows(name, given.values).values, *_by_row(name, given))
    is_kept = name == "corpus" and isinstance(given, Packed | Bits)
    values = given if is_kept else as_array(name, given)
    if isinstance(given, list | tuple) and values.dtype == np.int64:
        for fitting in filter(Range.of_values(values).fits, (I8, U8)):
            return Rows(values.astype(fitting.dtype))
    format = formats.find(values.dtype)
    if name == "queries" and format and format.is_float:
        return Rows(float32_range(name, values).astype(np.float32, copy=False))
    if format not in (BOOL, I8, U8):
        raise TypeError(
            f"{name} must have type int8, uint8 or bool{', or floats' * (name == 'queries')}, "
            f"got {values.dtype}; see lowgemm.quantize"
        )
    return Rows(values)


def _by_row(name: str, given: Quantized) -> tuple[Array, Array | None]:
    """Its scales and zero points."""
    scale, zero = (np.atleast_2d(given.spread(x)) for x in (given.scale, given.zero))
    if max(scale.shape[-1], zero.shape[-1]) > 1 or scale.ndim > 2:
        raise ValueError(
            f"a Quantized {name} must have one scale or a scale for each row, as "
            f"quantize(x, axis=0) gives; got {given.scale.shape} for values of {given.shape}"
        )
    rows = math.prod(given.shape[:-1])
    zeros = np.broadcast_to(zero[:, 0].astype(np.int64), rows) if zero.any() else None
    return np.broadcast_to(scale[:, 0], rows), zeros


def _as_bits(name: str, rows: Rows) -> Rows:
    values = rows.values
    if not isinstance(values, np.ndarray) or rows.is_real or formats.of(values) not in (I8, U8):
        raise TypeError(
            f"for this metric, {name} must be a plain array of uint8 rows of packed bits, "
            f"as numpy.packbits gives; got {type(values).__name__} of {values.dtype}"
        )
    if values.shape[1] >= 1 << 28:
        raise OverflowError(f"with rows of {values.shape[1]} bytes, a score may not fit int32")
    return Rows(values.view(BITS.dtype))


def _check_overflow(asking: Rows, searched: Rows, metric: str) -> None:
    depth, sides = asking.values.shape[1], (asking, searched)
    if formats.of(asking.values).is_float:
        return

    def fits(*ranges: Range) -> bool:
        zeros = (Range(0, 0) if x.zero is None else Range.of_values(x.zero) for x in sides)
        x, y = map(Range.minus, ranges, zeros)
        exact_l2 = metric == "l2" and not (asking.is_real or searched.is_real)
        term = x.minus(y).times(x.minus(y)) if exact_l2 else x.times(y)
        return bool(term.magnitude * depth < 2**31)

    if not fits(*(Range.of_format(formats.of(x.values)) for x in sides)):
        held = getattr(searched.values, "held", searched.values)
        values = held.span if isinstance(held, Bits) else getattr(held, "values", None)
        if not fits(Range.of_values(asking.values), values or Range.of_values(held)):
            raise OverflowError(f"with K = {depth} and these values, a score may not fit int32")
