"""Operators that work element by element, and those that fill or copy. Each returns a formula."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowgemm.graph.expressions import Expr, number, read
from lowgemm.graph.recipes.indexing import position
from lowgemm.graph.views import View, dense
from lowgemm.model import formats
from lowgemm.model.formats import BOOL, F32, F64, I64, Format
from lowgemm.model.ranges import Range
from lowgemm.model.symbolic import Symbolic
from lowgemm.torch.backend.translator import HANDLERS, Translator, handles, require

_FLOAT32_MAX = float(torch.finfo(torch.float32).max)


def operand(x: Any, format: Format) -> Expr:
    """In the type in which torch computes a result of that format."""
    format = F32 if format.is_float else format
    if isinstance(x, View):
        return read(x).to(format)
    require(isinstance(x, int | float | Symbolic), "has an argument of an unknown kind")
    if format == BOOL or isinstance(x, Symbolic):
        return number(x, F64 if isinstance(x, float) else I64).to(format)
    fits = not _FLOAT32_MAX < abs(x) < float("inf") if format.is_float else Range(x, x).fits(format)
    require(fits, f"has a number that does not fit {format}")
    return number(x, format)


def _on(kinds: str, formula: Callable[..., Expr], *names: str) -> None:
    """For an operator whose arguments take the result's type, which is of one of those kinds."""

    def handler(_: Translator, out: View, *args: Any) -> Expr:
        kind = "b" if out.format == BOOL else "f" if out.format.is_float else "i"
        require(kind in kinds, f"is not implemented for {out.format}")
        require(len(args) == formula.__code__.co_argcount, "is not implemented for its arguments")
        return formula(*(operand(x, out.format) for x in args))

    HANDLERS.update(dict.fromkeys(names, handler))


def _hard_gate(x: Expr) -> Expr:
    return (x + 3).max(0).min(6)


_on("fi", lambda x, y: x + y, "add")
_on("fi", lambda x, y: x - y, "sub", "subtract")
_on("fi", lambda x, y: x * y, "mul", "multiply")
_on("f", lambda x, y: x / y, "truediv", "div", "true_divide")
_on("fi", lambda x: -x, "neg")
_on("fi", lambda x: x.apply("abs"), "abs")
_on("fi", lambda x: x * x, "square")
_on("fi", lambda x, y: x.max(y), "maximum", "clamp_min")
_on("fi", lambda x, y: x.min(y), "minimum", "clamp_max")
_on("bi", lambda x: ~x, "invert", "bitwise_not")
_on("b", lambda x: ~x, "logical_not")
_on("bi", lambda x, y: x & y, "and", "bitwise_and")
_on("b", lambda x, y: x & y, "logical_and")
_on("bi", lambda x, y: x.apply("or", y), "or", "bitwise_or")
_on("b", lambda x, y: x.apply("or", y), "logical_or")
_on("bi", lambda x, y: x.apply("xor", y), "xor", "bitwise_xor")
_on("f", lambda x: x.inverse(), "reciprocal")
_on("f", lambda x: x.apply("sqrt").inverse(), "rsqrt")
for _name in ("sqrt", "exp", "tanh", "sigmoid", "sin", "cos"):
    _on("f", (lambda name: lambda x: x.apply(name))(_name), _name)


def _activation(
    formula: Callable[[Expr], Expr], _: Translator, out: View, input: View, inplace: bool = False
) -> Expr:
    require(out.format.is_float, f"is not implemented for {out.format}")
    return formula(read(input))


_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    **{name: functools.partial(Expr.activated, name=name) for name in ("relu", "relu6", "silu")},
    "hardsigmoid": lambda x: _hard_gate(x) / 6,
    "hardswish": lambda x: x * _hard_gate(x) / 6,
}
for _name, _formula in _ACTIVATIONS.items():
    HANDLERS[_name] = functools.partial(_activation, _formula)


@handles("gelu")
def _gelu(_: Translator, out: View, input: View, approximate: str = "none") -> Expr:
    return read(input).activated("gelu_tanh" if approximate == "tanh" else "gelu")


@handles("leaky_relu")
def _leaky_relu(
    _: Translator, out: View, input: View, negative_slope: float = 0.01, inplace: bool = False
) -> Expr:
    return ((x := read(input)) < 0).where(x * negative_slope, x)


@handles("hardtanh")
def _hardtanh(
    t: Translator,
    out: View,
    input: View,
    min_val: float = -1,
    max_val: float = 1,
    inplace: bool = False,
) -> Expr:
    return _clamp(t, out, input, min_val, max_val)


@handles("clamp", "clip")
def _clamp(_: Translator, out: View, input: View, min: Any = None, max: Any = None) -> Expr:
    x = operand(input, out.format)
    x = x if min is None else x.max(operand(min, out.format))
    return x if max is None else x.min(operand(max, out.format))


def _extreme(name: str, t: Translator, out: View, input: View, other: Any) -> Expr | None:
    require(isinstance(other, View), "is not implemented along an axis")
    return HANDLERS[name](t, out, input, other)


HANDLERS.update(
    max=functools.partial(_extreme, "maximum"), min=functools.partial(_extreme, "minimum")
)


@handles("pow")
def _pow(_: Translator, out: View, input: Any, exponent: Any) -> Expr:
    require(
        out.format.is_float and isinstance(exponent, int | float),
        "is not implemented for its exponent",
    )
    require(abs(exponent) in (0.5, 1, 2, 3), "is not implemented for its exponent")
    x = operand(input, out.format)
    if abs(exponent) == 0.5:
        x = x.apply("sqrt")
    else:
        x = functools.reduce(Expr.__mul__, [x] * int(abs(exponent)))
    return x if exponent > 0 else x.inverse()


def _compare(
    formula: Callable[[Expr, Expr], Expr], _: Translator, out: View, input: Any, other: Any
) -> Expr:

    def stand_in(x: Any) -> Any:
        if isinstance(x, View):
            return torch.empty([1] * x.ndim, dtype=getattr(torch, x.format.name), device="meta")
        return 2 if isinstance(x, Symbolic) else x

    like = map(stand_in, (input, other))
    format = formats.find(torch.result_type(*like))
    assert format
    # torch rounds a number to a narrow float before it compares.
    require(
        not format.is_float or format == F32 or 0 in (input, other),
        f"is not implemented for {format}",
    )
    return formula(operand(input, format), operand(other, format))


for _name, _test in {
    "lt": lambda x, y: x < y,
    "gt": lambda x, y: y < x,
    "le": lambda x, y: x.apply("at_most", y),
    "ge": lambda x, y: y.apply("at_most", x),
    "eq": lambda x, y: x.apply("equal", y),
    "ne": lambda x, y: ~x.apply("equal", y),
}.items():
    HANDLERS[_name] = functools.partial(_compare, _test)


@handles("where")
def _where(_: Translator, out: View, condition: View, input: Any, other: Any) -> Expr:
    # As a method, it has its condition second.
    require(condition.format == BOOL and getattr(input, "format", None) != BOOL, "is ambiguous")
    return read(condition).where(operand(input, out.format), operand(other, out.format))


@handles("masked_fill")
def _masked_fill(_: Translator, out: View, input: View, mask: View, value: Any) -> Expr:
    return read(mask).where(operand(value, out.format), read(input))


@handles("clone", "contiguous", "to", "type_as", "float", "half", "bfloat16", "long", "int", "bool")
def _copy(_: Translator, out: View, input: View, *args: Any, **kwargs: Any) -> Expr:
    return read(input)


@handles("copy_")
def _copy_from(_: Translator, out: View, input: View, src: Any, non_blocking: bool = False) -> Expr:
    return operand(src, out.format)


@handles("reshape", "reshape_as", "flatten")
def _reshape(t: Translator, out: View, input: View, *args: Any, **kwargs: Any) -> None:
    t.graph.compute(
        out._replace(shape=input.shape, strides=dense(input.shape, out.format.itemsize)),
        read(input),
    )


def _filled(value: float, _: Translator, out: View, *args: Any, **kwargs: Any) -> Expr:
    require("out" not in kwargs, "is not implemented for its arguments")
    return operand(value, out.format)


for _value, _names in enumerate(
    (("zeros", "zeros_like", "new_zeros", "zero_"), ("ones", "ones_like", "new_ones"))
):
    HANDLERS.update(dict.fromkeys(_names, functools.partial(_filled, _value)))


@handles("full", "full_like", "fill_")
def _full(t: Translator, out: View, like: Any, fill_value: Any, **kwargs: Any) -> Expr:
    return _filled(fill_value, t, out, **kwargs)


@handles("tensor", "scalar_tensor")
def _tensor(t: Translator, out: View, data: Any, **kwargs: Any) -> Expr:
    return _filled(data, t, out, **kwargs)


@handles("arange")
def _arange(_: Translator, out: View, *bounds: Any, dtype: Any = None, device: Any = None) -> Expr:
    require(all(isinstance(x, int | Symbolic) for x in bounds), "is not implemented for floats")
    return position(out.shape, {0: bounds[2] if bounds[2:] else 1}, bounds[0] if bounds[1:] else 0)
