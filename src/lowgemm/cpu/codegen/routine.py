"""What the compiler is asked for: one function, described by a hashable value."""

from __future__ import annotations

import abc
import functools
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from llvmlite import ir

from lowgemm.cpu.codegen import conversions, ragged
from lowgemm.cpu.codegen.builder import Builder
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.target import Target
from lowgemm.cpu.codegen.values import POINTER, Operand, Value, call, llvm_type
from lowgemm.model.formats import I64, Format

ENTRY_SYMBOL = "routine"

type Address = Annotated[Value, POINTER]


@dataclass(frozen=True)
class Routine(abc.ABC):
    """A function to generate.

    Its fields must determine its code, because its `repr` keys the compile cache. A field that
    holds another routine is compiled on its own and linked in; `Function.run` calls it.

    Its parameters are those of `emit`. Each is annotated as a `Value`, which is an int64; as an
    `Address`; as `Annotated[Ref, Structure]`; or as a `NamedTuple` of those.
    """

    target: Target

    returns: ClassVar[Format | None] = None

    @abc.abstractmethod
    def emit(self, f: Function, /, *args: Any, **unused: Any) -> None:
        """Write the body."""

    def callees(self) -> dict[str, Routine]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Routine)}

    def imports(self) -> dict[str, int]:
        """The addresses, in this process, of the outside symbols that the code names."""
        return {}

    @classmethod
    def formats(cls) -> list[Format]:
        """Of its parameters in machine code."""
        return list(_formats(cls.emit))

    @classmethod
    def in_order(cls, arguments: dict[str, Any]) -> list[Any]:
        """Named arguments as machine code takes them."""
        names = _parameters(cls.emit)
        if arguments.keys() != names.keys():
            raise TypeError(f"{cls.__name__} takes {list(names)}, got {list(arguments)}")
        groups = (x if isinstance(x, tuple) else (x,) for x in map(arguments.get, names))
        return [x.address if isinstance(x, Ref) else x for group in groups for x in group]


@functools.cache
def _parameters(owner: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(owner, include_extras=True)
    plain = {name: getattr(hint, "__value__", hint) for name, hint in hints.items()}  # not aliases
    return {name: hint for name, hint in plain.items() if name not in ("f", "return")}


def _formats(owner: Any) -> Iterator[Format]:
    for hint in _parameters(owner).values():
        if hasattr(hint, "_fields"):
            yield from _formats(hint)
        else:
            yield I64 if hint is Value else POINTER


def _named(f: Function, owner: Any, values: Iterator[Value]) -> dict[str, Any]:
    def take(hint: Any) -> Any:
        if hasattr(hint, "_fields"):
            return hint(**_named(f, hint, values))
        is_ref = getattr(hint, "__origin__", None) is Ref
        return Ref(f, next(values), hint.__metadata__[0]) if is_ref else next(values)

    return {name: take(hint) for name, hint in _parameters(owner).items()}


def build_module(routine: Routine) -> ir.Module:
    signature = _signature(routine.returns, routine.formats())
    function = ir.Function(ir.Module(context=ir.Context()), signature, ENTRY_SYMBOL)
    function.attributes.add("nounwind")
    f, pairs = Function(routine, function), zip(function.args, routine.formats(), strict=True)
    routine.emit(f, **_named(f, type(routine).emit, (Value(f.builder, *pair) for pair in pairs)))
    if routine.returns is None:
        f.builder.ret_void()
    else:
        f.builder.unreachable()
    return function.module


def _signature(returns: Format | None, parameters: Sequence[Format]) -> ir.FunctionType:
    result = ir.VoidType() if returns is None else llvm_type(returns)
    return ir.FunctionType(result, [llvm_type(format) for format in parameters])


class Function(Builder):
    """The body of a routine. It adds calls, conversions, and short or strided vectors."""

    def __init__(self, routine: Routine, function: ir.Function) -> None:
        super().__init__(routine.target, function)
        self.routine = routine

    def ret(self, result: Operand | None = None) -> None:
        if result is None or self.routine.returns is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self.value(result, self.routine.returns).raw)
        self.builder.position_at_end(self.builder.append_basic_block())

    def _arguments(self, callee: type[Routine], named: dict[str, Any]) -> list[Value]:
        pairs = zip(callee.in_order(named), callee.formats(), strict=True)
        values = [self.value(*pair) for pair in pairs]
        if [value.format for value in values] != callee.formats():
            raise TypeError(f"wrong argument types for {callee.__name__}")
        return values

    def run(self, callee: Routine, /, **arguments: Any) -> Value:
        """Call a routine that is a field of this one."""
        values = self._arguments(type(callee), arguments)
        return call(self.builder, self._name_of(callee), callee.returns, values)

    def run_at(self, address: Value, callee: Any, /, **arguments: Any) -> Value:
        """Call a routine of that class, wherever it is."""
        return self.call_address(address, callee.returns, *self._arguments(callee, arguments))

    def address_of(self, callee: Routine) -> Value:
        return self.symbol(self._name_of(callee))

    def _name_of(self, callee: Routine) -> str:
        return next(name for name, part in self.routine.callees().items() if part is callee)

    def call_address(self, address: Value, returns: Format | None, *args: Operand) -> Value:
        """Call a function that is not ours."""
        values = [self.value(arg) for arg in args]
        signature = _signature(returns, [value.format for value in values])
        callee = self.builder.inttoptr(address.to(I64).raw, signature.as_pointer())
        result = self.builder.call(callee, [value.raw for value in values])
        return Value(self.builder, result, I64 if returns is None else returns)

    def convert(self, value: Value, format: Format) -> Value:
        return conversions.convert(self.target, value, format)

    def load(
        self,
        address: Value,
        format: Format = I64,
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
            return super().load(address, format, lanes)
        return ragged.load(self, address, self.constant(fill, format, lanes), count, stride)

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
            super().store(address, value)
        else:
            ragged.store(self, address, value, count, stride)
