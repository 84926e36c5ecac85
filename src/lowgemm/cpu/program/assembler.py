"""Writing a program: symbolic sizes become arithmetic on registers, each worked out once.

Beside functions of sizes, an atom may be a "register", the "word" at an address, or a fact about an
input: its "address", "number" or "form", or the "shape" or "stride" of one axis.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lowgemm.cpu.program.execute import FRAME_UNIT
from lowgemm.cpu.program.frame import Frame, Input, Op, Result
from lowgemm.model.formats import Array
from lowgemm.model.symbolic import Atom, Size, Symbolic, symbol, terms_of

Path = tuple[str | int, ...]  # to a field: names and indices


@functools.cache
def number_of(*path: str | int, ctype: Any = Frame) -> int:
    """Of the register that is this field."""
    offset = 0
    for key in path:
        if isinstance(key, str):
            offset, ctype = offset + getattr(ctype, key).offset, dict(ctype._fields_)[key]
        else:
            offset, ctype = offset + key * ctypes.sizeof(ctype._type_), ctype._type_
    return offset // 8


def field(*path: str | int) -> Symbolic:
    """What it holds, for one that does not change while the code runs."""
    return symbol("register", number_of(*path))


def _words(ctype: Any) -> int:
    return ctypes.sizeof(ctype) // 8


class Assembler:
    def __init__(self, inputs: int, results: int) -> None:
        self._results = _words(Frame) + inputs * _words(Input)
        self.registers = [0] * (self._results + results * _words(Result))
        self.registers[number_of("inputs")], self.registers[number_of("results")] = inputs, results
        self.code: list[tuple[int, int, int, int]] = []
        self._constants: dict[int, int] = {}
        self._known: dict[Size, int] = {}  # the register of each size that has been worked out
        self._held: dict[int, Size] = {}  # what each field was last set to
        self._second_part = 0

    def result_field(self, result: int, *path: str | int) -> int:
        return self._results + result * _words(Result) + number_of(*path, ctype=Result)

    def _new(self, value: int = 0) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def _emit(self, op: Op, x: Size, y: Size, to: int | None = None) -> int:
        operands = self.register(x), self.register(y)
        self.code.append((op, to := self._new() if to is None else to, *operands))
        return to

    def register(self, size: Size) -> int:
        if isinstance(size, int):
            if size not in self._constants:
                self._constants[size] = self._new(size)
            return self._constants[size]
        if size not in self._known:
            self._known[size] = self._work_out(size)
        return self._known[size]

    def settled(self, size: Size) -> Size:
        """The same, as one atom, so that arithmetic on it stays short."""
        return size if isinstance(size, int) else symbol("register", self.register(size))

    def define(self, name: Symbolic, size: Size) -> None:
        self._known[name] = self.register(size)

    def _work_out(self, size: Symbolic) -> int:
        if len(size.terms) > 1:
            return self._emit(Op.ADD, *_addends(size))
        [(atoms, factor)] = size.terms
        if factor != 1:
            return self._emit(Op.MULTIPLY, size // factor, factor)
        (atom, power), *others = atoms
        if others or power > 1:
            first = symbol(atom.name, *atom.args)
            return self._emit(Op.MULTIPLY, first, size // first)
        return self._atom(atom)

    def _atom(self, atom: Atom) -> int:
        name, (first, *rest) = atom

        def of_input(name: str) -> Symbolic:
            start = _words(Frame) + first * _words(Input)
            return symbol("register", start + number_of(name, ctype=Input))

        match name:
            case "register":
                return int(first)
            case "address" | "number" | "form":
                return self.register(of_input("form" if name == "form" else "data"))
            case "shape":
                return self._emit(Op.LOAD, of_input("shape"), 8 * rest[0])
            case "stride":
                stride = symbol("word", of_input("strides"), 8 * rest[0])
                return self.register(stride * of_input("stride_unit"))
        return self._emit(Op.LOAD if name == "word" else Op[name.upper()], first, *rest)

    def set(self, register: int, size: Size) -> None:
        if self._held.get(register) != size:
            is_ready = isinstance(size, int) or size in self._known
            self._emit(Op.ADD, *((size, 0) if is_ready else _addends(size)), to=register)
            self._held[register] = size

    def check(self, x: Size, y: Size) -> None:
        if x != y:
            self._emit(Op.CHECK, x, y, to=0)

    def run(self, step: int, fields: Mapping[Path, Size], transposes: bool) -> None:
        """Set those fields of the frame, and run its job."""
        for path, size in fields.items():
            self.set(number_of(*path), size)
        self._emit(Op.RUN, 0, 0, to=step)
        if transposes:
            self._held.clear()

    @contextlib.contextmanager
    def shared(self, tasks: Size) -> Iterator[None]:
        """The code of the body runs once for each task, maybe in a frame that is then dropped."""
        self._emit(Op.SHARE, tasks, 0, to=0)
        start, outside, self._held = len(self.code), dict(self._known), {}
        yield
        self._emit(Op.STOP, 0, 0, to=0)
        self.code[start - 1] = (Op.SHARE, len(self.code) - start, *self.code[start - 1][2:])
        self._known, self._held = outside, {}

    def end_first_part(self) -> None:
        self._emit(Op.STOP, 0, 0, to=0)
        self._second_part = len(self.code)

    def finish(self) -> tuple[Array, Array]:
        """The frame, and the code that it points to."""
        self._emit(Op.STOP, 0, 0, to=0)
        code = np.array(self.code, np.int32)
        frame = np.array(
            self.registers + [0] * (-len(self.registers) % (FRAME_UNIT // 8)), np.int64
        )
        head = Frame.from_buffer(frame.data)
        head.nbytes, head.first_part = frame.nbytes, code.ctypes.data
        head.second_part = code[self._second_part :].ctypes.data
        return frame, code


def _addends(size: Size) -> tuple[Size, Size]:
    """The second is its simplest term, as the rest is the likelier to be known."""
    atoms, factor = min(terms_of(size), key=lambda term: len(term[0]))
    term = Symbolic(frozenset({(atoms, factor)})) if atoms else factor
    return size - term, term
