"""Formulas as trees, whose leaves are views. `model/formulas.py` lists the operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lowgemm.graph.views import COUNTING, View
from lowgemm.model.formats import BOOL, I32, I64, Format
from lowgemm.model.formulas import ACCESSES, Formula, Term
from lowgemm.model.symbolic import Size, Symbolic

_RESULTS = {"less": BOOL, "at_most": BOOL, "equal": BOOL, "nearest": I32}


@dataclass(frozen=True, eq=False)
class Expr:
    name: str
    format: Format
    args: tuple[Expr, ...] = ()
    option: Any = None  # of a read or a store, its view. That ends with any axes that it indexes

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args[self.name == "store" :]

    def like(self, other: Operand) -> Expr:
        return other if isinstance(other, Expr) else number(other, self.format)

    def apply(self, name: str, *others: Operand, option: Any = None) -> Expr:
        args = (self, *map(self.like, others))
        return Expr(name, _RESULTS.get(name, self.format), args, option)

    def to(self, format: Format) -> Expr:
        return self if format == self.format else Expr("convert", format, (self,))

    def where(self, x: Expr, y: Operand) -> Expr:
        return Expr("where", x.format, (self, x, x.like(y)))

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("subtract", other)

    def __mul__(self, other: Operand) -> Expr:
        factor = self.like(other)
        is_one = factor.name == "constant" and float(factor.option) == 1
        return self if is_one else self.apply("multiply", factor)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("divide", other)

    def __neg__(self) -> Expr:
        return self.apply("negate")

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("less", other)

    def __and__(self, other: Expr) -> Expr:
        return self.apply("and", other)

    def __invert__(self) -> Expr:
        return self.apply("not")

    def max(self, other: Operand) -> Expr:
        return self.apply("max", other)

    def min(self, other: Operand) -> Expr:
        return self.apply("min", other)

    def inverse(self) -> Expr:
        return self.like(1) / self

    def activated(self, name: str | None) -> Expr:
        return self.apply("activation", option=name) if name else self


Operand = Expr | Size | float


def number(value: Size | float, format: Format = I64) -> Expr:
    if isinstance(value, Symbolic):
        return read(View.counting(first=value)).to(format)
    return Expr("constant", format, option=repr(float(value) if format.is_float else int(value)))


def read(view: View, *indices: Expr) -> Expr:
    """A narrow float comes as a float32."""
    format = view.format.sums if view.format.is_float else view.format
    return Expr("count" if view.buffer is COUNTING else "read", format, indices, view)


def store(view: View, value: Expr, *indices: Expr) -> Expr:
    format = view.format.sums if view.format.is_float else view.format
    return Expr("store", format, (value.to(format), *indices), view)


def as_stored(stored: Expr) -> Expr:
    """What reading back a store would give."""
    value, format = stored.args[0], stored.option.format
    return value if format == value.format else Expr("convert", value.format, (value,), format)


def given(format: Format) -> Expr:
    return Expr("given", format)


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Each once, and after its arguments."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for arg in x.args:
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def views_in(roots: Iterable[Expr]) -> list[View]:
    return list(dict.fromkeys(x.option for x in nodes(roots) if x.name in ACCESSES))


def rewrite(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """`change` sees each node with its arguments already changed."""
    new: dict[Expr, Expr] = {}

    def visit(x: Expr) -> Expr:
        if x not in new:
            args = x.args and tuple(map(visit, x.args))
            new[x] = change(x if args == x.args else Expr(x.name, x.format, args, x.option))
        return new[x]

    return tuple(map(visit, roots))


def with_views(roots: Iterable[Expr], change: Callable[[View], View]) -> tuple[Expr, ...]:
    return rewrite(
        roots,
        lambda x: Expr(x.name, x.format, x.args, change(x.option)) if x.name in ACCESSES else x,
    )


def formula(roots: Iterable[Expr], slots: Mapping[View, int]) -> Formula:
    """Equal terms come once."""
    terms: dict[Term, int] = {}
    places: dict[Expr, int] = {}
    for x in nodes(roots):
        option = slots[x.option] if x.name in ACCESSES else x.option
        term = Term(x.name, x.format, tuple(places[arg] for arg in x.args), option)
        places[x] = terms.setdefault(term, len(terms))
    return tuple(terms)
