"""Elementwise arithmetic as a list of terms, each of which may use earlier ones.

A formula is the body of a loop, or one operation of an epilogue. The terms are:

    constant              the option, which is a number as text, so that -0.0 and NaN compare well
    given                 in an epilogue, the value so far
    read                  an element of the array in the option's slot. Any arguments index it
    count                 the address that `read` would read, which makes a number of any position
    store                 writes its first argument to that array. Any others index it
    convert               as C does, except that a float saturates and a bool is "not zero". The
                          option may name a narrow float, to round to on the way
    sum, greatest, least  over a loop's reduced axes
    activation            the function that the option names
    nearest               the nearest int32 to a small float, ties to even
    where, fma            of three arguments
    add, subtract, multiply, divide, max, min, and, or, xor, less, at_most, equal
    negate, abs, not, sqrt, exp, tanh, sigmoid, sin, cos
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lowgemm.model.formats import Format

REDUCTIONS = {"sum": "add", "greatest": "max", "least": "min"}  # and how each combines two values
ACCESSES = ("read", "count", "store")


class Term(NamedTuple):
    name: str
    format: Format
    args: tuple[int, ...] = ()  # the places of earlier terms
    option: Any = None


type Formula = tuple[Term, ...]
