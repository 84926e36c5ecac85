"""A right operand in a backend's own layout: what `pack`, a layer and a corpus all hold."""

from __future__ import annotations

import abc
from typing import Any

from lowgemm.model.formats import Format
from lowgemm.model.geometry import Shaped
from lowgemm.model.ranges import Range


class Prepared:
    """What stands for a right operand that was packed."""

    held: Any  # a `PackedMatrix`, or a plain copy where that is read as fast
    _native: Any = None  # for the CPU's entry: that copy, or the bytes of a `Buffer`


class PackedMatrix(Shaped, Prepared, abc.ABC):
    """One matrix, or a batch of them. Its `dtype` is that of the values that it was made from."""

    stored: Format | None = None  # in which it holds them, where that can vary
    values: Range  # that its integers lie in

    @property
    def held(self) -> PackedMatrix:
        return self

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def plain(self) -> Any:
        """The values that it was made from, in a new array on its device."""
