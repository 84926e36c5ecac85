"""This machine's limits: one core's instruction peak, and how fast it reads each amount of data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from lowgemm.cpu import isa
from lowgemm.cpu.codegen import Address, Function, Routine, Value, compiler
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.packed import aligned
from lowgemm.dispatch.tuning import measure
from lowgemm.model.formats import I64

_STEPS = 50_000
_STREAMS = 4


@dataclass(frozen=True)
class Peak(Routine):
    """Nothing but a dot's own multiply-add, on registers."""

    dot: Dot
    chains: int

    def emit(self, f: Function, memory: Address, count: Value) -> None:
        dot, zero = self.dot, self.dot.zero(f)
        factor = dot.factor(dot.takes[-1])
        b = f.load(memory, factor, dot.elements)
        places = [memory + i * zero.nbytes for i in range(self.chains)]
        accs = [f.variable(f.load(place, zero.format, zero.lanes)) for place in places]
        with f.loop(0, count):
            for acc in accs:  # each is its own factor, so that nothing can be hoisted
                a = acc.view(dot.partner(factor))
                acc.set(dot.multiply(f, acc, a.shuffle(range(dot.elements)), b))
        for place, acc in zip(places, accs, strict=True):
            f.store(place, acc.get())


@dataclass(frozen=True)
class Read(Routine):
    def emit(self, f: Function, memory: Address, count: Value) -> None:
        lanes, part = 256 // I64.itemsize, count // (256 * _STREAMS) * 256
        seen = f.variable(f.constant(0, I64, lanes))
        with f.loop(0, part, 256) as offset:
            for stream in range(_STREAMS):
                seen.set(seen | f.load(memory + part * stream + offset, I64, lanes))
        f.store(memory, seen.get())


def _callable(routine: Routine, nbytes: int, count: int) -> Callable[[], object]:
    run, memory = compiler.function(routine), aligned(nbytes)
    memory[:] = 0
    address = memory.ctypes.data
    return lambda: (run(memory=address, count=count), memory)


@functools.cache
def peak(family: str) -> float:
    """Products a second. On AMX and i8mm it is that of the vector instructions, which they pass."""
    name = "int16wrap" if family == "int16" else family
    offered = [
        (x, dot) for x in isa.usable() for dot in x.dots if dot.name == name and not dot.tiled_only
    ]
    if not offered:  # such values are widened
        return peak("float32")
    each, dot = offered[0]
    chains = 14 // dot.registers
    [seconds] = measure([_callable(Peak(each.target, dot, chains), 4096, _STEPS)], 10)
    # An exact int16 product takes two multiplies.
    return chains * _STEPS * dot.elements / seconds / (2 if family == "int16" else 1)


def bandwidth(nbytes: float) -> float:
    """Bytes a second, when that much is read over and over."""
    return _bandwidth(1 << max(int(nbytes).bit_length() - 1, 18))


@functools.cache
def _bandwidth(nbytes: int) -> float:
    return nbytes / measure([_callable(Read(isa.best().target), nbytes, nbytes)])[0]


def floor(family: str, products: float, nbytes: float, threads: int) -> float:
    """The least seconds, if each thread had a core's full peak and bandwidth."""
    return max(products / peak(family), nbytes / bandwidth(nbytes / threads)) / threads
