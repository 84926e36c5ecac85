"""Scalars and vectors of generated code, typed by formats and combined with operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from lowgemm.model.formats import F32, F64, I32, I64, U64, Encoding, Format

FLAG = Format("flag", 1, Encoding.UNSIGNED)  # the result of a comparison; never stored
POINTER = Format("pointer", 64, Encoding.UNSIGNED)  # untyped, so adding to it counts bytes
HALF = Format("half", 16, Encoding.FLOAT)  # float16, for an instruction that converts it
BFLOAT = Format("bfloat", 16, Encoding.FLOAT)  # bfloat16, for an instruction that multiplies it


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


# Other floats travel as their bits: LLVM may convert a `half` just to move it, by a library call.
_FLOATS = {HALF: ir.HalfType(), BFLOAT: _BFloatType(), F32: ir.FloatType(), F64: ir.DoubleType()}


def llvm_type(format: Format, lanes: int = 1) -> ir.Type:
    """The LLVM type of `lanes` elements. One lane is a scalar."""
    if format == POINTER:
        return ir.PointerType()
    element = _FLOATS.get(format) or ir.IntType(1 if format == FLAG else 8 * format.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(
    builder: ir.IRBuilder, name: str, returns: Format | None, args: Sequence[Value], lanes: int = 1
) -> Value:
    """Call an intrinsic or an imported function, declaring it from the arguments' types."""
    raw = [arg.raw for arg in args]
    if name not in builder.module.globals:
        result = ir.VoidType() if returns is None else llvm_type(returns, lanes)
        types = [llvm_type(arg.format, arg.lanes) for arg in args]
        ir.Function(builder.module, ir.FunctionType(result, types), name)
    result = builder.call(builder.module.globals[name], raw)
    return Value(builder, result, FLAG if returns is None else returns, lanes)


def constant(
    builder: ir.IRBuilder, value: float | Sequence[float], format: Format, lanes: int = 1
) -> Value:
    """A number in every lane, or a sequence with one number for each."""
    number = float if format in _FLOATS else int
    raw: Any = None  # LLVM's zero of any type
    if isinstance(value, Sequence):
        raw, lanes = [number(item) for item in value], len(value)
    elif value or math.copysign(1, value) < 0:
        raw = number(value) if lanes == 1 else [number(value)] * lanes
    return Value(builder, ir.Constant(llvm_type(format, lanes), raw), format, lanes)


class Value:
    """An immutable run-time value. Integer arithmetic wraps; float arithmetic is never fused."""

    def __init__(
        self, builder: ir.IRBuilder, raw: ir.Value, format: Format, lanes: int = 1
    ) -> None:
        self.builder, self._raw, self.format, self.lanes = builder, raw, format, lanes

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def nbytes(self) -> int:
        return self.lanes * self.format.itemsize

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells this type, such as `v16f32`."""
        element = f"{'f' if self.format in _FLOATS else 'i'}{self.format.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while generating; use Function.when")

    def like(self, other: Operand) -> Value:
        """`other` as a value of this type."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, other, self.format, self.lanes)

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        other = self.like(other)
        if other.format != self.format:
            raise TypeError(f"cannot combine {self.format} with {other.format}")
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def _by_kind(self, signed: str, unsigned: str, real: str) -> str:
        return real if self.format.is_float else signed if self.format.is_signed else unsigned

    def _binary(self, other: Operand, signed: str, unsigned: str = "", real: str = "") -> Value:
        x, y = self._pair(other)
        emit = getattr(self.builder, self._by_kind(signed, unsigned or signed, real))
        return Value(self.builder, emit(x.raw, y.raw), self.format, x.lanes)

    def _compare(self, operator: str, other: Operand) -> Value:
        x, y = self._pair(other)
        emit = getattr(self.builder, self._by_kind("icmp_signed", "icmp_unsigned", "fcmp_ordered"))
        return Value(self.builder, emit(operator, x.raw, y.raw), FLAG, x.lanes)

    def __add__(self, other: Operand) -> Value:
        if self.format != POINTER:
            return self._binary(other, "add", real="fadd")
        offset = other if isinstance(other, Value) else constant(self.builder, other, I64)
        address = self.builder.gep(self.raw, [offset.raw], source_etype=ir.IntType(8))
        return Value(self.builder, address, POINTER)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", real="fsub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", real="fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", real="fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """For sizes and indices: both sides must be non-negative."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> Value:
        """For sizes and indices: both sides must be non-negative."""
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr", "lshr")

    def __neg__(self) -> Value:
        if self.format.is_float:
            return Value(self.builder, self.builder.fneg(self.raw), self.format, self.lanes)
        return self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.format.is_float else self.max(-self)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def eq(self, other: Operand) -> Value:
        return self._compare("==", other)

    def ne(self, other: Operand) -> Value:
        return self._compare("!=", other)

    def any(self) -> Value:
        """Whether this flag holds in any lane."""
        return self.as_bits().ne(0)

    def as_bits(self) -> Value:
        """Bit i is lane i of this flag, which has 64 lanes at most."""
        bits = self.builder.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.builder, self.builder.zext(bits, llvm_type(U64)), U64)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this flag. Two plain numbers give an int64."""
        if not isinstance(if_true, Value):
            model = if_false if isinstance(if_false, Value) else constant(self.builder, 0, I64)
            if_true = model.like(if_true)
        x, y = if_true.splat(max(self.lanes, if_true.lanes))._pair(if_false)
        return Value(self.builder, self.builder.select(self.raw, x.raw, y.raw), x.format, x.lanes)

    def min(self, other: Operand) -> Value:
        """The lesser value; a NaN in `self` is kept."""
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Value:
        """The greater value; a NaN in `self` is kept."""
        return (self < other).select(other, self)

    def nearest_integer(self, low: Value | None = None, high: Value | None = None) -> Value:
        """Ties to even, for a float whose magnitude is under a quarter of 2**(bits of precision).

        Adding 1.5 * 2**23 (or 2**52) makes the float unit round, and leaves the integer in the low
        bits. Unlike a rounding instruction, this is in every CPU's baseline.

        With such bounds the float may be any number: the sum's bits still order as it does.
        """
        whole = I32 if self.format == F32 else I64
        magic = self.like(1.5 * 2.0 ** (self.format.bits - 1 - self.format.exponent_bits))
        bits = (self + magic).view(whole)
        if low is not None and high is not None:
            bits = bits.max((low + magic).view(whole)).min((high + magic).view(whole))
        return bits - magic.view(whole)

    def bit_length(self) -> Value:
        """Of a 64-bit integer, taken as unsigned."""
        unknown_at_zero = constant(self.builder, 0, FLAG)
        return -call(self.builder, "llvm.ctlz.i64", I64, [self, unknown_at_zero]) + 64

    def without_low_bits(self, bits: int) -> Value:
        """As Python's `>>`, which takes any count."""
        most = self.format.bits - 1
        shifted = self >> min(bits, most) if bits else self
        return shifted >> 1 if bits > most else shifted

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def round_up(self, multiple: Operand) -> Value:
        return self.ceil_div(multiple) * multiple

    def intrinsic(self, name: str, *others: Value) -> Value:
        """Call `llvm.<name>`, whose arguments and result all have this type."""
        args = [self, *(other.splat(self.lanes) for other in others)]
        return call(self.builder, f"llvm.{name}.{self.suffix}", self.format, args, self.lanes)

    def to(self, format: Format) -> Value:
        """Convert each lane as C does: integers wrap, and floats truncate to integers.

        `Function.convert` also knows bool and the floats that LLVM does not compute with.
        """
        source, signed = self.format, self.format.is_signed
        wider = format.bits > source.bits
        assert source == format or all(x in _FLOATS for x in (source, format) if x.is_float)
        if source == POINTER:
            operation = "ptrtoint"
        elif format == POINTER:
            operation = "inttoptr"
        elif source.is_float and format.is_float:
            operation = "fpext" if wider else "fptrunc"
        elif source.is_float:
            operation = "fptosi"
        elif format.is_float:
            operation = "sitofp" if signed else "uitofp"
        else:
            operation = ("sext" if signed else "zext") if wider else "trunc"
        # llvmlite passes a value through when the LLVM types are already equal.
        raw = getattr(self.builder, operation)(self.raw, llvm_type(format, self.lanes))
        return Value(self.builder, raw, format, self.lanes)

    def view(self, format: Format) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.nbytes // format.itemsize
        raw = self.builder.bitcast(self.raw, llvm_type(format, lanes))
        return Value(self.builder, raw, format, lanes)

    def fenced(self) -> Value:
        """The same vector, which LLVM will not merge with the operations that use it."""
        return self.view(F32).intrinsic("arithmetic.fence").view(self.format)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane. A value that has that many lanes is returned as it is."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot combine {self.lanes} lanes with {lanes}")
        blank = ir.Constant(llvm_type(self.format, lanes), ir.Undefined)
        first = Value(self.builder, blank, self.format, lanes).with_lane(0, self)
        return first.shuffle([0] * lanes)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        raw = self.builder.insert_element(self.raw, scalar.raw, ir.IntType(32)(lane))
        return Value(self.builder, raw, self.format, self.lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number; those of `other` follow this vector's."""
        raw = self.raw
        if len(indices) == 1 and other is None:
            lane = self.builder.extract_element(raw, ir.IntType(32)(indices[0]))
            return Value(self.builder, lane, self.format)
        order = constant(self.builder, list(indices), I32).raw
        picked = self.builder.shuffle_vector(raw, raw if other is None else other.raw, order)
        return Value(self.builder, picked, self.format, len(indices))


type Operand = Value | float


class Variable(Value):
    """A value that can be set again. Each use reads what it holds at that point of the code."""

    @property
    def raw(self) -> ir.Value:
        return self.builder.load(self._raw, typ=llvm_type(self.format, self.lanes))

    def get(self) -> Value:
        return Value(self.builder, self.raw, self.format, self.lanes)

    def set(self, value: Operand) -> None:
        self.builder.store(self._pair(value)[1].raw, self._raw)
