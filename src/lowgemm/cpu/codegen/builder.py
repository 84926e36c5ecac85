"""The body of a function: variables, structured control flow and plain memory access."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from lowgemm.cpu.codegen.target import Target
from lowgemm.cpu.codegen.values import (
    FLAG,
    POINTER,
    Operand,
    Value,
    Variable,
    call,
    constant,
    llvm_type,
)
from lowgemm.model.formats import I32, I64, Format

CACHE_LINE = 64


@dataclass(frozen=True)
class Span:
    """A piece of a range. `count` is None where all `width` elements exist."""

    start: Value
    width: int
    count: Value | None

    def existing(self, x: Value, otherwise: Operand) -> Value:
        """A vector of this width, with `otherwise` in the lanes past `count`."""
        if self.count is None:
            return x
        lanes = constant(x.builder, range(self.width), I32)
        return (lanes < self.count.to(I32)).select(x, otherwise)


class Builder:
    def __init__(self, target: Target, function: ir.Function) -> None:
        self.target = target
        self._frame = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._frame.position_before(self._frame.branch(self.builder.block))
        self._staging: dict[int, Value] = {}

    # Values

    def constant(
        self, value: float | Sequence[float], format: Format = I64, lanes: int = 1
    ) -> Value:
        return constant(self.builder, value, format, lanes)

    def value(self, operand: Operand, format: Format = I64) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, format)

    def variable(self, initial: Operand) -> Variable:
        initial = self.value(initial)
        slot = self._allocate(llvm_type(initial.format, initial.lanes))
        self.builder.store(initial.raw, slot)
        return Variable(self.builder, slot, initial.format, initial.lanes)

    def stack(self, nbytes: int, pinned: bool = False) -> Value:
        """Uninitialised memory. Windows needs a whole frame to stay under 4 KB.

        `pinned` memory starts on a cache line, and LLVM cannot move its contents to registers.
        """
        slot = self._allocate(ir.ArrayType(ir.IntType(64), -(-nbytes // 8) + 8 * pinned))
        first = Value(self.builder, slot, POINTER)
        return first + (-first.to(I64) & 63) if pinned else first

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

    def jump_if(self, condition: Value, block: ir.Block) -> None:
        rest = self.builder.append_basic_block()
        self.builder.cbranch(condition.raw, block, rest)
        self.builder.position_at_end(rest)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the yielded function is given a flag that holds."""
        head, after = self.builder.append_basic_block(), self.builder.append_basic_block()

        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield lambda condition: self.jump_if(condition, after)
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

    def call(self, name: str, returns: Format | None, *args: Operand, lanes: int = 1) -> Value:
        """Call an intrinsic or an imported function. Plain numbers are passed as int64."""
        return call(self.builder, name, returns, [self.value(arg) for arg in args], lanes)

    # Memory. Nothing is assumed to be aligned.

    def load(self, address: Value, format: Format = I64, lanes: int = 1) -> Value:
        raw = self.builder.load(address.raw, typ=llvm_type(format, lanes), align=1)
        return Value(self.builder, raw, format, lanes)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, address.raw, align=1)

    def prefetch(self, address: Value) -> None:
        """Any address will do, as this never faults."""
        read, nearest, data = (self.constant(flag, I32) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", None, address, read, nearest, data)

    def keep_order(self) -> None:
        """LLVM moves no load or store across this. It takes no instruction."""
        self.builder.fence("seq_cst", "singlethread")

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
