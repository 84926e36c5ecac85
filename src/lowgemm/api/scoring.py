"""How each metric turns the sums of a product into scores, and scores into ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowgemm.api.matmul import matmul
from lowgemm.cpu.binding.search import squared_norms
from lowgemm.cpu.operands.packed import Panels
from lowgemm.model import formats
from lowgemm.model.epilogue import Operation
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import BITS, F32, F64, Array
from lowgemm.model.packed import Prepared

METRICS = ("dot", "cosine", "l2", "hamming", "jaccard")
ON_BITS = ("hamming", "jaccard")

_NEGATED = Operation("negate")


class Rows(NamedTuple):
    """Queries, or part of a corpus. They stand for `(values - zero) * scale`."""

    values: Any  # of shape (N, K), or packed, of shape (K, N)
    scale: Array | None = None  # each of shape (N,)
    zero: Array | None = None

    def take(self, rows: slice | Array) -> Rows:
        def part(x: Any) -> Any:
            if isinstance(x, Prepared):
                return x.held.columns(rows) if isinstance(x.held, Panels) else x.held.T[rows]
            return x[rows] if isinstance(rows, slice) else x.take(rows, 0)

        return Rows(*(None if x is None else part(x) for x in self))

    @property
    def is_real(self) -> bool:
        return self.scale is not None or formats.of(self.values).is_float

    def squares(self) -> Array:
        """Each row's squared norm before scaling, which for packed bits is the count of ones."""
        values, zero = self.values, self.zero
        if not isinstance(values, np.ndarray):  # it is immutable, so it keeps them
            if "_squares" not in vars(values):
                values._set(_squares=Rows(np.asarray(values).T).squares())
            return np.asarray(values._squares)
        if formats.of(values) == BITS:
            return np.asarray(matmul(values, np.zeros(values.shape[1], BITS.dtype)))
        if formats.of(values).is_float:
            return np.asarray(np.square(values, dtype=np.float64).sum(1))
        squares = squared_norms(values, np.empty(len(values), np.int64))
        if zero is not None:
            squares = squares + zero * (zero * values.shape[1] - 2 * self.sums())
        return np.asarray(squares)

    def sums(self) -> Array:
        ones = np.ones(self.values.shape[1], np.int8)
        return np.asarray(
            matmul(self.values, ones, dtype="f8" if self.values.itemsize > 1 else "i8")
        )


class Scoring:
    """Greater is better in what its operations leave, so distances are negated."""

    def __init__(self, metric: str, queries: Rows, corpus: Rows) -> None:
        self.metric, self.is_real = metric, queries.is_real or corpus.is_real
        self.is_float = self.is_real or metric in ("cosine", "jaccard")
        self.floats_meet_zeros = corpus.zero is not None and formats.of(queries.values).is_float
        self.query_terms = {name: x[:, None] for name, x in self.terms("query", queries).items()}
        if self.floats_meet_zeros:  # an integer product takes zero points itself
            self.query_terms["query_sum"] = -queries.sums()[:, None]
        scaling = [Operation("multiply", (f"{side}_factor",)) for side in ("query", "corpus")]
        norms = ("query_norm", "corpus_norm")
        operations = {
            "dot": scaling,
            "cosine": scaling,
            "l2": [*scaling, Operation("distance", norms)],
            "hamming": [_NEGATED],
            "jaccard": [Operation("jaccard", norms)],
        }[metric]
        if self.is_float:
            centring = [Operation("add", ("query_sum", "corpus_zero"))]
            operations = [Operation("convert", option=F64), *centring, *operations]
            operations += [Operation("convert", option=F32)]
        self.operations = operations

    def terms(self, side: str, rows: Rows) -> dict[str, Array]:
        """The arrays that the operations name, with a value for each row."""
        terms = {"factor": rows.scale, "zero": rows.zero if self.floats_meet_zeros else None}
        if self.metric not in ("dot", "hamming"):
            terms |= self._norms(rows.squares(), 1.0 if rows.scale is None else rows.scale)
        return {f"{side}_{name}": x for name, x in terms.items() if x is not None}

    @standard_floats()
    def _norms(self, squares: Array, scale: Any) -> dict[str, Array]:
        if self.metric == "cosine":  # of the scale, only the sign is left
            nothing = np.zeros(len(squares))
            return {
                "factor": np.divide(np.sign(scale), np.sqrt(squares), nothing, where=squares > 0)
            }
        if self.is_real:
            return {"norm": squares * np.square(scale, dtype=np.float64)}
        return {"norm": squares.astype(np.int32)}  # wrapping, as the sum does until it fits

    def refill(self, arrays: dict[str, Array], queries: Array, corpus: Array) -> None:
        """Overwrite the terms among `arrays` with those of other integers of the same shapes."""
        if self.metric == "l2":
            squared_norms(queries, arrays["query_norm"])
            squared_norms(corpus, arrays["corpus_norm"])
        elif self.is_float:
            terms = self.terms("query", Rows(queries)) | self.terms("corpus", Rows(corpus))
            for name, values in terms.items():
                arrays[name].reshape(-1)[:] = values

    def scores(self, ranks: Array) -> Array:
        if self.is_float:
            ranks = (ranks ^ ((ranks >> 31) & 0x7FFFFFFF)).view(np.float32)
        if self.metric not in ("l2", "hamming"):
            return ranks
        return 0 - ranks if self.is_float else -ranks  # a distance of 0 is not to be -0.0
