"""An operand that no kernel reads where it lies. `dispatch/blocks.py` decodes it block by block."""

from __future__ import annotations

import abc
from typing import Any

from lowgemm.model.formats import Array
from lowgemm.model.geometry import Shaped
from lowgemm.model.ranges import Range


class Encoded(Shaped, abc.ABC):
    span: Range  # that its values lie in

    @abc.abstractmethod
    def __getitem__(self, key: Any) -> Encoded:
        """A view. The key has a slice for each axis."""

    @abc.abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array: ...

    @abc.abstractmethod
    def is_transpose_of(self, other: Any) -> bool: ...
