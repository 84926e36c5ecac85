"""One shape of one job: our call, the peers' calls, and the answer that they must all give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import lowgemm as lg
from lowgemm.bench.peers import Contender
from lowgemm.model.formats import Array

rng = np.random.default_rng(0)


class Case(NamedTuple):
    ours: Contender
    peers: dict[str, Callable[[], Contender]]  # making a call fails if its library is not installed
    expected: Array
    products: float  # that the result needs, at the least
    nbytes: float  # that must be read or written, at the least
    family: str = "int8"  # whose instruction peak bounds it
    error: float = 0  # relative, that is allowed
    # Of a result, in the form of `expected`. It is not timed, so a peer may give its own form.
    normal_form: Callable[[Array], Array] = np.asarray

    def is_right(self, call: Contender) -> bool:
        result = call()
        if hasattr(result, "is_quantized"):  # a tensor
            result = result.int_repr() if result.is_quantized else result.double()
        result = self.normal_form(np.asarray(result)).astype(np.float64)
        error = np.linalg.norm(result - self.expected)
        return bool(error <= self.error * np.linalg.norm(self.expected))

    def right_peers(self) -> dict[str, Contender]:
        """Those that run here, and give the answer."""
        calls = {}
        for name, make in self.peers.items():
            with contextlib.suppress(ImportError, RuntimeError):  # torch's, for a CPU that it lacks
                calls[name] = make()
        return {name: call for name, call in calls.items() if self.is_right(call)}


def integers(dtype: Any, *shape: int) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def normal(dtype: Any, *shape: int) -> Array:
    return rng.standard_normal(shape, np.float32).astype(dtype)


def exact(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def product(
    a: Array, b: Array, right: Any = None, itemsize: int = 4, **others: Callable[[], Contender]
) -> Case:
    """`right` is B as we take it, if that is packed. `itemsize` is the result's."""
    expected, right = exact(a, b), b if right is None else right
    nbytes = a.nbytes + right.nbytes + expected.size * itemsize
    return Case(lambda: lg.matmul(a, right), others, expected, expected.size * a.shape[-1], nbytes)


def as_floats(a: Array, b: Array) -> Contender:
    """NumPy, which is spared the conversion. It is exact while sums stay under 2**24."""
    left, right = a.astype(np.float32), b.astype(np.float32)
    return lambda: left @ right


def then(call: Contender, finish: Callable[[Any], Any]) -> Contender:
    return lambda: finish(call())
