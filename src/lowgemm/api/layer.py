"""What `Linear` and `Conv2d` share: each is one immutable array of bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from lowgemm.model.arguments import one_of
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array
from lowgemm.model.quantized import float32_range
from lowgemm.model.stages import ACTIVATIONS, Frozen


class Layer(Frozen):
    _memory_type: ClassVar[Any]
    _weights_type: ClassVar[Any]
    _memory: Any
    bits: int
    activation: str | None

    def _hold(self, memory: Any) -> None:
        if "_memory" in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable")
        self._set(_memory=memory, bits=memory.form.bits, activation=memory.form.activation)

    @classmethod
    def _holding(cls, memory: Any) -> Self:
        layer = cls.__new__(cls)
        layer._hold(memory)
        return layer

    @classmethod
    def of(cls, weights: Any) -> Self:
        """From the form that depends on no CPU."""
        return cls._holding(cls._memory_type.of(weights))

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return int(self._memory.data.nbytes)

    @standard_floats()
    def dequantize(self) -> Array:
        """The float32 weight that the layer stands for."""
        return np.asarray(self._memory.weights().dequantize())

    def state_dict(self) -> dict[str, Array]:
        """Copies, in plain arrays, that restore it on any CPU, in this and every later version."""
        return dict(self._memory.weights().state())

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls.of(cls._weights_type.from_state(state))

    __getstate__ = state_dict

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._hold(self._memory_type.of(self._weights_type.from_state(state)))

    def as_bytes(self) -> Array:
        """The whole layer, as the one array that it runs from. It must not be written to."""
        return self._memory.data  # type: ignore[no-any-return]

    @classmethod
    def from_bytes(cls, data: Array) -> Self:
        """The reverse of `as_bytes`. It shares `data`, unless that is for another kind of CPU."""
        memory = cls._memory_type(data)
        return cls._holding(memory if memory.is_native else cls._memory_type.of(memory.weights()))

    @classmethod
    def fingerprint(cls, data: Array) -> bytes:
        """A few bytes that differ between any two different results of `as_bytes`."""
        return bytes(cls._memory_type(data).header)


def checked_finish(rows: int, bias: npt.ArrayLike | None, activation: str | None) -> dict[str, Any]:
    offsets = np.zeros(rows) if bias is None else float32_range("bias", bias)
    if offsets.shape not in ((), (rows,)):
        raise ValueError(f"bias must have shape ({rows},), got {offsets.shape}")
    return {
        "bias": np.broadcast_to(offsets, rows).astype(np.float32),
        "activation": one_of("activation", activation, (None, *ACTIVATIONS)),
    }
