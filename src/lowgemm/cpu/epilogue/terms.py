"""The arithmetic terms of `model/formulas.py` as vector code, for loops and epilogues alike.

A bool is a flag in registers, and a narrow float is a float32 that has been rounded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from lowgemm.cpu.codegen import FLAG, Function, Value
from lowgemm.cpu.epilogue import activations
from lowgemm.model.formats import BOOL, F32, I64, U8, Format
from lowgemm.model.formulas import Term


def in_registers(format: Format) -> Format:
    return FLAG if format == BOOL else format.sums if format.is_float else format


def from_memory(f: Function, x: Value) -> Value:
    return x.ne(0) if x.format == BOOL else f.convert(x, in_registers(x.format))


def to_memory(f: Function, x: Value, format: Format) -> Value:
    return x.to(U8) if format == BOOL else f.convert(x, format)


def _convert(f: Function, x: Value, format: Format) -> Value:
    if format == BOOL:
        return ~x.eq(0)
    if format.is_float:
        return from_memory(f, f.convert(x.to(in_registers(format)), format))
    if x.format.is_float:  # LLVM's plain conversion is undefined past the range
        whole = f.constant(0, I64, x.lanes)
        x = f.call(f"llvm.fptosi.sat.{whole.suffix}.{x.suffix}", I64, x, lanes=x.lanes)
    return x.to(format)


def _with_nan(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """The test of y falls away where that is a constant."""
    return lambda x, y: y.eq(y).select(pick(x, y), y) if x.format.is_float else pick(x, y)


PLAIN: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "max": _with_nan(Value.max),
    "min": _with_nan(Value.min),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": Value.eq,
    "negate": operator.neg,
    "abs": lambda x: abs(x) if x.format.is_float or x.format.is_signed else x,
    "not": operator.invert,
    "where": Value.select,
    "fma": lambda x, y, z: x.intrinsic("fmuladd", y, z),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "nearest": Value.nearest_integer,
    "sin": activations.sine,
    "cos": lambda x: activations.sine(x, quarters=1),
}
_SMOOTH = {"exp": activations.exp, "tanh": activations.tanh, "sigmoid": activations.sigmoid}


def compute(f: Function, term: Term, args: list[Value]) -> Value:
    if term.name == "constant":
        number = float(term.option) if term.format.is_float else int(term.option)
        return f.constant(number, in_registers(term.format))
    args = [x.splat(max(each.lanes for each in args)) for x in args]
    if term.name == "convert":
        return _convert(f, args[0], term.option or term.format)
    if term.name in PLAIN:
        return PLAIN[term.name](*args)
    assert args[0].format == F32
    return (_SMOOTH.get(term.name) or activations.ACTIVATIONS[term.option])(f, args[0])
