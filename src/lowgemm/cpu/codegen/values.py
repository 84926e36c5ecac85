"""Scalars and vectors of generated code, typed by NumPy dtypes and combined with operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

DType: TypeAlias = np.dtype[Any]

I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
FLAG: DType = np.dtype(np.bool_)  # the result of a comparison; never stored
POINTER: DType = np.dtype("V8")  # untyped, so adding to it counts bytes

_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def bits_type(nbytes: int, kind: str = "u") -> DType:
    return np.dtype(f"{kind}{nbytes}")


def llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    """The LLVM type of `lanes` elements. One lane is a scalar."""
    if dtype == POINTER:
        return ir.PointerType()
    bits = 1 if dtype == FLAG else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(bits)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(
    builder: ir.IRBuilder, name: str, returns: DType | None, args: Sequence[Value], lanes: int = 1
) -> Value:
    """Call an intrinsic or an imported function, declaring it from the arguments' types."""
    raw = [arg.raw for arg in args]
    if name not in builder.module.globals:
        result = ir.VoidType() if returns is None else llvm_type(returns, lanes)
        types = [llvm_type(arg.dtype, arg.lanes) for arg in args]
        ir.Function(builder.module, ir.FunctionType(result, types), name)
    result = builder.call(builder.module.globals[name], raw)
    return Value(builder, result, FLAG if returns is None else returns, lanes)


def constant(
    builder: ir.IRBuilder, value: float | Sequence[float], dtype: DType, lanes: int = 1
) -> Value:
    """A number in every lane, or a sequence with one number for each."""
    number = float if dtype.kind == "f" else int
    raw: Any = None  # LLVM's zero of any type
    if isinstance(value, Sequence):
        raw, lanes = [number(item) for item in value], len(value)
    elif value:
        raw = number(value) if lanes == 1 else [number(value)] * lanes
    return Value(builder, ir.Constant(llvm_type(dtype, lanes), raw), dtype, lanes)


class Value:
    """An immutable run-time value. Integer arithmetic wraps; float arithmetic is never fused."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, dtype: DType, lanes: int = 1) -> None:
        self.builder, self._raw, self.dtype, self.lanes = builder, raw, dtype, lanes

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def nbytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells this type, such as `v16f32`."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while generating; use Function.when")

    def like(self, other: Operand) -> Value:
        """`other` as a value of this type."""
        if isinstance(other, Value):
            return other
        return constant(self.builder, other, self.dtype, self.lanes)

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        other = self.like(other)
        if other.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {other.dtype}")
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def _by_kind(self, signed: str, unsigned: str, real: str) -> str:
        return {"i": signed, "f": real}.get(self.dtype.kind, unsigned)

    def _binary(self, other: Operand, signed: str, unsigned: str = "", real: str = "") -> Value:
        x, y = self._pair(other)
        emit = getattr(self.builder, self._by_kind(signed, unsigned or signed, real))
        return Value(self.builder, emit(x.raw, y.raw), self.dtype, x.lanes)

    def _compare(self, operator: str, other: Operand) -> Value:
        x, y = self._pair(other)
        emit = getattr(self.builder, self._by_kind("icmp_signed", "icmp_unsigned", "fcmp_ordered"))
        return Value(self.builder, emit(operator, x.raw, y.raw), FLAG, x.lanes)

    def __add__(self, other: Operand) -> Value:
        if self.dtype != POINTER:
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
        return self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else self.max(-self)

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
        return Value(self.builder, self.builder.select(self.raw, x.raw, y.raw), x.dtype, x.lanes)

    def min(self, other: Operand) -> Value:
        """The lesser value; a NaN in `self` is kept."""
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Value:
        """The greater value; a NaN in `self` is kept."""
        return (self < other).select(other, self)

    def bit_length(self) -> Value:
        """Of a 64-bit integer, taken as unsigned."""
        unknown_at_zero = constant(self.builder, 0, FLAG)
        return -call(self.builder, "llvm.ctlz.i64", I64, [self, unknown_at_zero]) + 64

    def without_low_bits(self, bits: int) -> Value:
        """As Python's `>>`, which takes any count."""
        most = 8 * self.dtype.itemsize - 1
        shifted = self >> min(bits, most) if bits else self
        return shifted >> 1 if bits > most else shifted

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def round_up(self, multiple: Operand) -> Value:
        return self.ceil_div(multiple) * multiple

    def intrinsic(self, name: str, *others: Value) -> Value:
        """Call `llvm.<name>`, whose arguments and result all have this type."""
        args = [self, *(other.splat(self.lanes) for other in others)]
        return call(self.builder, f"llvm.{name}.{self.suffix}", self.dtype, args, self.lanes)

    def to(self, dtype: DType) -> Value:
        """Convert each lane as C does: integers wrap, and floats truncate to integers."""
        source, signed = self.dtype, self.dtype.kind == "i"
        wider = source == FLAG or dtype.itemsize > source.itemsize
        if source == POINTER:
            operation = "ptrtoint"
        elif source.kind == "f" and dtype.kind == "f":
            operation = "fpext" if wider else "fptrunc"
        elif source.kind == "f":
            operation = "fptosi"
        elif dtype.kind == "f":
            operation = "sitofp" if signed else "uitofp"
        else:
            operation = ("sext" if signed else "zext") if wider else "trunc"
        # llvmlite passes a value through when the LLVM types are already equal.
        raw = getattr(self.builder, operation)(self.raw, llvm_type(dtype, self.lanes))
        return Value(self.builder, raw, dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.nbytes // dtype.itemsize
        raw = self.builder.bitcast(self.raw, llvm_type(dtype, lanes))
        return Value(self.builder, raw, dtype, lanes)

    def fenced(self) -> Value:
        """The same vector, which LLVM will not merge with the operations that use it."""
        return self.view(F32).intrinsic("arithmetic.fence").view(self.dtype)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane. A value that has that many lanes is returned as it is."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot combine {self.lanes} lanes with {lanes}")
        blank = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        return Value(self.builder, blank, self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        raw = self.builder.insert_element(self.raw, scalar.raw, ir.IntType(32)(lane))
        return Value(self.builder, raw, self.dtype, self.lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes by number; those of `other` follow this vector's."""
        raw = self.raw
        if len(indices) == 1 and other is None:
            lane = self.builder.extract_element(raw, ir.IntType(32)(indices[0]))
            return Value(self.builder, lane, self.dtype)
        order = constant(self.builder, list(indices), I32).raw
        picked = self.builder.shuffle_vector(raw, raw if other is None else other.raw, order)
        return Value(self.builder, picked, self.dtype, len(indices))


Operand: TypeAlias = Value | float


class Variable(Value):
    """A value that can be set again. Each use reads what it holds at that point of the code."""

    @property
    def raw(self) -> ir.Value:
        return self.builder.load(self._raw, typ=llvm_type(self.dtype, self.lanes))

    def get(self) -> Value:
        return Value(self.builder, self.raw, self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        self.builder.store(self._pair(value)[1].raw, self._raw)
