"""Sizes that are known only at run time, as polynomials. Equal forms mean equal values."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# Atoms that are functions of two sizes. All others stand for something that a call supplies.
FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "quotient": lambda x, y: x // y if y else 0,
    "max": max,
    "less": operator.lt,
}


class Atom(NamedTuple):
    name: str
    args: tuple[Any, ...] = ()


type Monomial = frozenset[tuple[Atom, int]]  # with their powers
_ONE: Monomial = frozenset()


class Symbolic:
    """It is never a constant: arithmetic gives a plain `int` for that."""

    __slots__ = ("terms",)

    def __init__(self, terms: frozenset[tuple[Monomial, int]]) -> None:
        self.terms = terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return _sum(self, other) if other else self

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        exact = exact_quotient(self, other)
        return symbol("quotient", self, other) if exact is None else exact

    def __rfloordiv__(self, other: Size) -> Size:
        return symbol("quotient", other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = (
            "*".join([str(factor)] + [f"{x.name}{x.args}" for x, n in atoms for _ in range(n)])
            for atoms, factor in self.terms
        )
        return f"({' + '.join(sorted(parts))})"


type Size = int | Symbolic


def symbol(name: str, *args: Any) -> Symbolic:
    return Symbolic(frozenset({(frozenset({(Atom(name, args), 1)}), 1)}))


def terms_of(size: Size) -> Iterable[tuple[Monomial, int]]:
    return size.terms if isinstance(size, Symbolic) else [(_ONE, size)] * bool(size)


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: Counter[Monomial] = Counter()
    for atoms, factor in terms:
        total[atoms] += factor
    kept = {atoms: factor for atoms, factor in total.items() if factor}
    return Symbolic(frozenset(kept.items())) if kept.keys() - {_ONE} else kept.get(_ONE, 0)


@functools.lru_cache(maxsize=1 << 12)
def _sum(x: Size, y: Size) -> Size:
    return _collected([*terms_of(x), *terms_of(y)])


@functools.lru_cache(maxsize=1 << 12)
def _product(x: Size, y: Size) -> Size:
    return _collected(
        (frozenset((Counter(dict(a)) + Counter(dict(b))).items()), i * j)
        for a, i in terms_of(x)
        for b, j in terms_of(y)
    )


@functools.lru_cache(maxsize=1 << 12)
def exact_quotient(x: Size, y: Size) -> Size | None:
    """None unless y is seen to divide x. A sum divides only its multiples by one term."""
    if not y:
        return None
    (atoms, factor), *others = terms_of(y)
    divisor = Counter(dict(atoms))
    parts = [
        (frozenset((Counter(dict(own)) - divisor).items()), multiple // factor)
        for own, multiple in terms_of(x)
    ]
    candidates = [_collected([part]) for part in parts] if others and x else [_collected(parts)]
    return next((each for each in candidates if each * y == x), None)


@functools.lru_cache(maxsize=1 << 12)
def at_most(x: Size, y: Size) -> bool:
    """Whether that is sure to hold, given that no atom is negative."""
    return all(factor > 0 for _, factor in terms_of(y - x))


def maximum(x: Size, y: Size) -> Size:
    if isinstance(difference := x - y, int):
        return x if difference > 0 else y
    return symbol("max", x, y)


def minimum(x: Size, y: Size) -> Size:
    return x + y - maximum(x, y)


def less(x: Size, y: Size) -> Size:
    """1 or 0."""
    return int(difference < 0) if isinstance(difference := x - y, int) else symbol("less", x, y)


def choose(flag: Size, if_set: Size, otherwise: Size) -> Size:
    return otherwise + flag * (if_set - otherwise)


def evaluate(size: Size, given: Callable[[Atom], int]) -> int:
    total = 0
    for atoms, factor in terms_of(size):
        for atom, power in atoms:
            if function := FUNCTIONS.get(atom.name):
                factor *= function(*(evaluate(x, given) for x in atom.args)) ** power
            else:
                factor *= given(atom) ** power
        total += factor
    return total
