"""The builder of one routine: variables, structured control flow, calls and memory access."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from lowgemm.cpu.codegen import ragged
from lowgemm.cpu.codegen.routine import Routine
from lowgemm.cpu.codegen.values import (
    FLAG,
    I32,
    I64,
    POINTER,
    DType,
    Operand,
    Value,
    Variable,
    call,
    constant,
    llvm_type,
)

ENTRY_SYMBOL = "routine"
CACHE_LINE = 64


@dataclass(frozen=True)
class Span:
    """A piece of a range. `count` is None where all `width` elements exist."""

    start: Value
    width: int
    count: Value | None


def build_module(routine: Routine) -> ir.Module:
    f = Function(routine)
    routine.emit(f, *f.arguments)
    if routine.returns is None:
        f.builder.ret_void()
    else:
        f.builder.unreachable()
    return f.builder.module


def _signature(returns: DType | None, parameters: Sequence[DType]) -> ir.FunctionType:
    result = ir.VoidType() if returns is None else llvm_type(returns)
    return ir.FunctionType(result, [llvm_type(dtype) for dtype in parameters])


class Function:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.target = routine, routine.target
        signature = _signature(routine.returns, routine.parameters)
        function = ir.Function(ir.Module(context=ir.Context()), signature, ENTRY_SYMBOL)
        function.attributes.add("nounwind")
        self._frame = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.builder.block))
        self.arguments = [
            Value(self.builder, raw, dtype)
            for raw, dtype in zip(function.args, routine.parameters, strict=True)
        ]
        self._staging: dict[int, Value] = {}

    # Values

    def constant(self, value: float | Sequence[float], dtype: DType = I64, lanes: int = 1) -> Value:
        return constant(self.builder, value, dtype, lanes)

    def value(self, operand: Operand, dtype: DType = I64) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, dtype)

    def variable(self, initial: Operand) -> Variable:
        initial = self.value(initial)
        slot = self._allocate(llvm_type(initial.dtype, initial.lanes))
        self.builder.store(initial.raw, slot)
        return Variable(self.builder, slot, initial.dtype, initial.lanes)

    def stack(self, nbytes: int) -> Value:
        """Uninitialised memory. Windows needs a whole frame to stay under 4 KB."""
        slot = self._allocate(ir.ArrayType(ir.IntType(64), -(-nbytes // 8)))
        return Value(self.builder, slot, POINTER)

    def staging(self, nbytes: int) -> Value:
        """Stack memory that all who ask for this size share."""
        if nbytes not in self._staging:
            self._staging[nbytes] = self.stack(nbytes)
        return self._staging[nbytes]

    def _allocate(self, kind: ir.Type) -> ir.Value:
        slot = self._frame.alloca(kind)
        slot.type = ir.PointerType()
        return slot

    def symbol(self, name: str) -> Value:
        """The address that `Routine.imports` gives for `name`."""
        module = self.builder.module
        if name not in module.globals:
            ir.GlobalVariable(module, ir.IntType(8), name).type = ir.PointerType()
        return Value(self.builder, module.globals[name], POINTER)

    # Control flow

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def either(self, condition: Value) -> Iterator[bool]:
        """Generate the body twice: for where `condition` holds, and for where it does not."""
        with self.builder.if_else(condition.raw) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """Generate the body once for each case."""
        after = self.builder.append_basic_block()
        jump = self.builder.switch(value.raw, after)
        for case in cases:
            block = self.builder.append_basic_block()
            jump.add_case(case, block)
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the yielded function is given a flag that holds."""
        head, after = self.builder.append_basic_block(), self.builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(condition.raw, after, rest)
            self.builder.position_at_end(rest)

        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield leave_if
        self.builder.branch(head)
        self.builder.position_at_end(after)

    @contextmanager
    def block(self) -> Iterator[Callable[[Value], None]]:
        """Run once, or until the yielded function is given a flag that holds."""
        with self.repeat() as leave_if:
            yield leave_if
            leave_if(self.constant(1, FLAG))

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Count as `range` does, upwards."""
        counter, stop = self.variable(start), self.value(stop)
        with self.repeat() as leave_if:
            index = counter.get()
            leave_if(index >= stop)
            yield index
            counter.set(index + step)

    def spans(
        self, total: Value, widths: Sequence[int], tail: int = 0, lead_in: Value | None = None
    ) -> Iterator[Span]:
        """Cover `range(total)` with as many whole spans of each width as fit, in turn.

        What is left goes into spans of width `tail`, the last of which may be short. So does a
        `lead_in` at the start. The body is generated once for each kind of span.
        """

        def short_spans(start: Value, stop: Value) -> Iterator[Span]:
            if widths and tail >= widths[-1]:  # there is one at most
                with self.when(start < stop):
                    yield Span(start, tail, stop - start)
            else:
                with self.loop(start, stop, tail) as first:
                    yield Span(first, tail, (stop - first).min(tail))

        done = self.constant(0)
        if lead_in is not None:
            yield from short_spans(done, lead_in)
            done = lead_in
        for width in widths:
            stop = total - (total - done) % width
            with self.loop(done, stop, width) as start:
                yield Span(start, width, None)
            done = stop
        if tail:
            yield from short_spans(done, total)

    @contextmanager
    def each_lane(self, flag: Value, count: Value | None) -> Iterator[Value]:
        """Loop over the numbers of the lanes, among the first `count`, in which a flag holds."""
        if count is not None:
            flag &= self.constant(range(flag.lanes), I32) < count.to(I32)
        left = self.variable(flag.as_bits())
        with self.repeat() as leave_if:
            leave_if(left.eq(0))
            lane = self.call("llvm.cttz.i64", I64, left, self.constant(1, FLAG))
            left.set(left & (left - 1))
            yield lane

    def ret(self, result: Operand | None = None) -> None:
        if result is None or self.routine.returns is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.value(result, self.routine.returns).raw)
        self.builder.position_at_end(self.builder.append_basic_block())

    # Calls

    def call(self, name: str, returns: DType | None, *args: Operand, lanes: int = 1) -> Value:
        """Call an intrinsic or an imported function. Plain numbers are passed as int64."""
        return call(self.builder, name, returns, [self.value(arg) for arg in args], lanes)

    def run(self, callee: Routine, *args: Operand) -> Value:
        """Call a routine that is a field of this one."""
        values = [self.value(*pair) for pair in zip(args, callee.parameters, strict=True)]
        if [value.dtype for value in values] != list(callee.parameters):
            raise TypeError(f"wrong argument types for {type(callee).__name__}")
        return call(self.builder, self._name_of(callee), callee.returns, values)

    def address_of(self, callee: Routine) -> Value:
        return self.symbol(self._name_of(callee))

    def own_address(self) -> Value:
        return Value(self.builder, self.builder.function, POINTER)

    def _name_of(self, callee: Routine) -> str:
        return next(name for name, part in self.routine.callees().items() if part is callee)

    def call_address(self, address: Value, returns: DType | None, *args: Operand) -> Value:
        values = [self.value(arg) for arg in args]
        signature = _signature(returns, [value.dtype for value in values])
        callee = self.builder.inttoptr(address.to(I64).raw, signature.as_pointer())
        result = self.builder.call(callee, [value.raw for value in values])
        return Value(self.builder, result, I64 if returns is None else returns)

    # Memory. Nothing is assumed to be aligned.

    def load(
        self,
        address: Value,
        dtype: DType = I64,
        lanes: int = 1,
        *,
        count: Value | None = None,
        stride: Value | None = None,
        fill: int = 0,
    ) -> Value:
        """Read `lanes` elements, `stride` bytes apart if it is given.

        With a `count` of at least 1, only that many are touched, and `fill` stands for the rest.
        """
        if lanes == 1 or (count is None and stride is None):
            raw = self.builder.load(address.raw, typ=llvm_type(dtype, lanes), align=1)
            return Value(self.builder, raw, dtype, lanes)
        return ragged.load(self, address, self.constant(fill, dtype, lanes), count, stride)

    def store(
        self,
        address: Value,
        value: Value,
        *,
        count: Value | None = None,
        stride: Value | None = None,
    ) -> None:
        """The reverse of `load`."""
        if value.lanes == 1 or (count is None and stride is None):
            self.builder.store(value.raw, address.raw, align=1)
        else:
            ragged.store(self, address, value, count, stride)

    def prefetch(self, address: Value) -> None:
        """Any address will do, as this never faults."""
        read, nearest, data = (self.constant(flag, I32) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", None, address, read, nearest, data)

    # Atomic int64 operations, all sequentially consistent

    def atomic_load(self, address: Value) -> Value:
        raw = self.builder.load_atomic(address.raw, "seq_cst", 8, typ=llvm_type(I64))
        return Value(self.builder, raw, I64)

    def atomic(self, operation: str, address: Value, operand: Operand) -> Value:
        """Apply `xchg`, `add`, `or` or `max`, and return what was there before."""
        raw = self.builder.atomic_rmw(operation, address.raw, self.value(operand).raw, "seq_cst")
        return Value(self.builder, raw, I64)

    def compare_exchange(self, address: Value, expected: int, new: int) -> Value:
        """Store `new` if `expected` is there, and return whether it was."""
        old, replacement = self.constant(expected).raw, self.constant(new).raw
        pair = self.builder.cmpxchg(address.raw, old, replacement, "seq_cst")
        return Value(self.builder, self.builder.extract_value(pair, 0), I64).eq(expected)
