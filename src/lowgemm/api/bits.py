"""`Bits`: integers of 1, 2 or 4 bits, where they lie in a buffer or a file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api.operand import Operand
from lowgemm.cpu.operands import codes
from lowgemm.model import arguments
from lowgemm.model.encoded import Encoded
from lowgemm.model.formats import I8, Array
from lowgemm.model.geometry import Shaped
from lowgemm.model.ranges import Range
from lowgemm.model.stages import Frozen


class Bits(Encoded, Operand, Frozen):
    """A read-only view of uint8 `data`, whose last axis holds `count` codes of `bits` bits.

    It serves as either operand of `matmul` and as a corpus, and is never unpacked whole.
    `numpy.asarray` does that. It has `shape` and `.T`, and takes slices.

    Args:
        bits: 1, 2 or 4.
        count: By default, as many as the bytes have room for.
        order: "big" if a byte's first code is in its highest bits, as in `numpy.packbits`, or
            else "little".
        values: The int8 that each code stands for. By default it is the code itself.
    """

    __module__ = "lowgemm"
    _fields = ("data", "bits", "count", "order", "values")
    data: Array
    bits: int
    count: int
    order: str
    values: Array
    _table: Array  # for each byte, the values of its codes
    _skipped = 0  # codes at the start of each row
    _is_transposed = False

    def __init__(
        self,
        data: npt.ArrayLike,
        bits: int,
        *,
        count: int | None = None,
        order: str = "big",
        values: npt.ArrayLike | None = None,
    ) -> None:
        is_buffer = isinstance(data, bytes | bytearray)
        array = arguments.as_array("data", memoryview(data) if is_buffer else data)  # type: ignore[arg-type]
        if array.dtype != np.uint8 or not array.ndim:
            raise TypeError(f"data must be uint8 with an axis, got {array.dtype} of {array.shape}")
        if arguments.count("bits", bits) not in (1, 2, 4):
            raise ValueError(f"bits must be 1, 2 or 4, got {bits}")
        room = array.shape[-1] * 8 // bits
        if (count := arguments.count("count", room if count is None else count)) > room:
            raise ValueError(f"count is {count}, but {array.shape[-1]} bytes hold {room} codes")
        meant = np.arange(1 << bits) if values is None else arguments.integers("values", values)
        if meant.shape != (1 << bits,) or not Range.of_values(meant).fits(I8):
            raise ValueError(f"values must be {1 << bits} numbers that fit int8, got {meant}")
        is_big = arguments.one_of("order", order, ("big", "little")) == "big"
        shifts, meant = np.arange(0, 8, bits)[:: -1 if is_big else 1], meant.astype(np.int8)
        table = meant[np.arange(256)[:, None] >> shifts & (1 << bits) - 1]
        array, meant.flags.writeable = array.view(), False
        array.flags.writeable = False
        self._set(bits=int(bits), order=order, values=meant, span=Range.of_values(meant))
        self._show(data=array, count=count, _table=table)

    def _show(self, **state: Any) -> Bits:
        self._set(**state)
        shape = (*self.data.shape[:-1], self.count)
        self._set(**vars(Shaped(shape[::-1] if self._is_transposed else shape, I8.dtype)))
        return self

    def _view(self, **changes: Any) -> Bits:
        return object.__new__(Bits)._show(**vars(self) | changes)

    @property
    def T(self) -> Bits:
        return self._view(_is_transposed=self.ndim > 1 and not self._is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Bits:
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > self.ndim or not all(isinstance(x, slice) for x in key):
            raise IndexError(f"Bits takes a slice for each of its axes, got {key!r}")
        slices = (*key, *[slice(None)] * (self.ndim - len(key)))
        *outer, along = slices[::-1] if self._is_transposed else slices
        kept, each = range(self._skipped, self._skipped + self.count)[along], 8 // self.bits
        if kept.step != 1:
            raise IndexError(f"along its codes, Bits takes no step but 1, got {along!r}")
        data = self.data[(*outer, slice(kept.start // each, None))]
        return self._view(data=data, count=len(kept), _skipped=kept.start % each)

    def take(self, indices: Array, axis: int) -> Array:
        """Those rows, unpacked."""
        if self._is_transposed:
            return np.asarray(self).take(indices, axis)
        return np.asarray(self._view(data=self.data.take(indices, axis)))

    def as_packbits(self) -> Array:
        """Flags as `numpy.packbits` lays them out. They are copied only if they lie otherwise."""
        if self.bits != 1 or sorted(self.values) != [0, 1]:
            raise TypeError(f"only Bits of the values 0 and 1 are packed bits, got {self!r}")
        is_usual = self.order == "big" and self.values[1] and not self._is_transposed
        if is_usual and not (self._skipped or self.count % 8):
            return self.data[..., : self.count // 8]
        packed, step = np.empty((len(self), -(-self.shape[1] // 8)), np.uint8), 1 << 12
        for first in range(0, len(self), step):
            packed[first : first + step] = np.packbits(np.asarray(self[first : first + step]), 1)
        return packed

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Bits cannot be read without a copy")
        stop, outer = self._skipped + self.count, self.data.shape[:-1]
        used = self.data[..., : -(-stop * self.bits // 8)]
        rows = codes.expand(used.reshape(math.prod(outer), used.shape[-1]), self._table)
        plain = rows.reshape(*outer, rows.shape[1])[..., self._skipped : stop]
        return np.asarray(plain.T if self._is_transposed else plain, dtype)

    def is_transpose_of(self, other: Any) -> bool:
        def identity(x: Bits) -> tuple[Any, ...]:
            return x.data.__array_interface__, x.count, x._skipped, x._table.tobytes()

        flipped = isinstance(other, Bits) and other._is_transposed != self._is_transposed
        return flipped and self.ndim == 2 and identity(self) == identity(other)

    def __getstate__(self) -> dict[str, Any]:
        """A view is stored as the codes from its first byte on, and which of them it shows."""
        whole = super().__getstate__() | {"count": self._skipped + self.count}
        return whole | {"skipped": self._skipped, "is_transposed": self._is_transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: state[name] for name in self._fields})
        shown = self[(*[slice(None)] * (self.ndim - 1), slice(state["skipped"], None))]
        self._set(**vars(shown.T if state["is_transposed"] else shown))

    def __repr__(self) -> str:
        return f"Bits(shape={self.shape}, bits={self.bits}, values={self.values.tolist()})"
