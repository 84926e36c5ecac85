"""The two ways in which a search keeps its best. `cpu/epilogue/top.py` describes their keys."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lowgemm.cpu.epilogue.top import HEADER, NO_KEY, NO_RANK
from lowgemm.model.call import Context
from lowgemm.model.epilogue import STORE, Operation
from lowgemm.model.formats import I32, I64, Array
from lowgemm.model.stages import Stage

_HEAP_BYTES = 128 << 20  # beyond one thread's; fewer threads run if k is that large
_KEY_BYTES = 2 << 20  # of the candidates that are stored at once, if k allows
_INSERTION, _LISTING_OVERHEAD = 40, 8000  # what each costs, in listed candidates
_HEAPING = Operation("top", ("threshold", "heap", "index"))
_LISTING = (Operation("candidate", ("index", "first")), STORE)


@functools.cache
def context_for(threads: int | None) -> Context:
    return Context({}, max_threads=threads)


def lists_are_quicker(queries: int, rows: int, k: int) -> bool:
    """A heap takes about k * (1 + ln(rows / k)) insertions."""
    heaping = _INSERTION * k * (1 + math.log(max(rows, 1) / max(k, 1)))
    return (heaping - rows) * queries > _LISTING_OVERHEAD


class Heaps:
    """Keeps the best inside the kernel."""

    most_rows = math.inf  # of a chunk

    def __init__(self, queries: int, k: int, threads: int) -> None:
        threads = min(threads, 1 + _HEAP_BYTES // max(8 * queries * k, 1))
        self.k, self.context = k, context_for(threads)
        self.records = np.full((queries, HEADER + threads * k), NO_KEY)
        self.records[:, 0] = k
        self.thresholds = np.full((queries, 1), NO_RANK, np.int32)
        offsets = np.arange(queries)[:, None] * self.records.strides[0]
        self._addresses = self.records.ctypes.data + offsets

    def stage(self, operations: list[Operation], first: int, arrays: dict[str, Any]) -> Stage:
        self.records[:, 1] = first
        state: dict[str, Any] = {"threshold": self.thresholds, "heap": self._addresses}
        return Stage([*operations, _HEAPING], I32, **arrays | state)

    def add(self, result: Any) -> None:
        pass

    def keys(self) -> Array:
        return self.records[:, HEADER:]


class Lists:
    """For a k that is much of the corpus: it stores a chunk's candidates, and partitions them."""

    def __init__(self, queries: int, k: int) -> None:
        self.k, self.context = k, context_for(None)
        self.best = np.empty((queries, 0 if queries else k), np.int64)
        self.most_rows = max(_KEY_BYTES // 8 // max(queries, 1), 2 * k)

    def stage(self, operations: list[Operation], first: int, arrays: dict[str, Any]) -> Stage:
        return Stage([*operations, *_LISTING], I64, first=np.array(first), **arrays)

    def add(self, result: Array) -> None:
        found = _greatest(result, self.k)
        self.best = _greatest(np.hstack([self.best, found]), self.k) if self.best.size else found

    def keys(self) -> Array:
        return self.best


def _greatest(keys: Array, k: int) -> Array:
    if keys.shape[1] > k:
        keys.partition(-k)
    return keys[:, -k:]
