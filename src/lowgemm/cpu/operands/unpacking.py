"""Reading packed panels that are not as a dot takes them: of fewer bits, or for another dot."""

from __future__ import annotations

from dataclasses import dataclass

from lowgemm.cpu.codegen import Address, Function, Routine, Value
from lowgemm.cpu.isa.base import Dot
from lowgemm.cpu.operands.panels import Storage
from lowgemm.model.formats import U8, Format, integer
from lowgemm.model.ranges import Range


@dataclass(frozen=True)
class PanelReader:
    storage: Storage
    dot: Dot
    result: Format

    @property
    def offset(self) -> int:
        """What is added to each stored code, if an integer dot could add it instead."""
        is_coded = self.storage.format.is_sub_byte and not self.result.is_float
        return Range.of_format(self.storage.format).low if is_coded else 0

    def load(
        self, f: Function, panel: Value, vectors: Value, k: Value, v: Value, less: int = 0
    ) -> list[Value]:
        """The dot's factors for `storage.unit` of K, in vector v of a panel that has `vectors`."""
        (source, format), storage = self.storage, self.storage
        address = panel + (k // storage.unit * vectors + v) * (source.elements * format.itemsize)
        stored = [f.load(address, U8 if format.is_sub_byte else format, source.elements)]
        if format.is_sub_byte:
            stored = [
                storage.decode(stored[0], n * format.bits) - less for n in range(storage.stacked)
            ]
        return [f.convert(part, self.result) for x in stored for part in self._regrouped(x)]

    def _regrouped(self, stored: Value) -> list[Value]:
        """Each lane's group of K, cut into the shorter groups of our dot."""
        whole, part = (x.group * stored.format.itemsize for x in (self.storage.dot, self.dot))
        if whole == part:
            return [stored]
        lanes, shifts = stored.view(integer(whole)), range(0, 8 * whole, 8 * part)
        return [(lanes >> shift).to(integer(part)).view(stored.format) for shift in shifts]


@dataclass(frozen=True)
class ExpandPanel(Routine):
    """Copies one panel into the dot's own layout, in whole units of the stored one's depth."""

    reader: PanelReader

    def emit(self, f: Function, panel: Address, vectors: Value, depth: Value, to: Address) -> None:
        reader, group = self.reader, self.reader.dot.group
        with f.loop(0, depth, reader.storage.unit) as k, f.loop(0, vectors) as v:
            for n, factor in enumerate(reader.load(f, panel, vectors, k, v)):
                f.store(to + ((k // group + n) * vectors + v) * factor.nbytes, factor)
