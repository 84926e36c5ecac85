"""`Linear`: floats in and out, int8 inside."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import conditioning
from lowgemm.cpu.linear.layer import PreparedLayer, Style, Team, launches
from lowgemm.cpu.linear.memory import Memory
from lowgemm.model import devices, forking
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.numbers import as_array, count, one_of
from lowgemm.model.problem import BFLOAT16, MAX_DIMENSIONS, Array
from lowgemm.model.quantized import Quantized, check_bits, float32_range
from lowgemm.model.stages import ACTIVATIONS, Frozen
from lowgemm.model.weights import MAX_FEATURES, Weights

__all__ = ["Linear", "Team"]

_OWN_THREADS = Team()
_DEFAULT_GROUP = 32  # at 4 bits
_FLOAT32, _FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)


class Linear(Frozen):
    """`activation(x @ weight.T + bias)`, with the weight and each row of `x` quantized.

    A row's result depends on that row alone. A NaN or an infinity makes its whole row NaN.
    A layer is immutable.

    Args:
        weight: Of shape (out, in). A `Quantized` one is used as it is given.
        bits: 8, or 4, which is lossy.
        group: Give each run of this many inputs its own scale; a multiple of 8. At 4 bits it
            defaults to 32.
        activation: "relu", "relu6", "gelu", "gelu_tanh" or "silu".
        condition: Centre, balance and rotate a float weight, which keeps outliers in `x` harmless.
    """

    __module__ = "lowgemm"
    in_features: int
    out_features: int
    bits: int
    group: int | None
    activation: str | None
    _memory: Memory
    _layer: PreparedLayer
    _launches: dict[Team, Any]  # `launches` for its style, which takes long to hash
    _own_launches: Any
    _on_devices: dict[Any, Any]

    @standard_floats()
    def __init__(
        self,
        weight: npt.ArrayLike | Quantized,
        bias: npt.ArrayLike | None = None,
        *,
        bits: int = 8,
        group: int | None = None,
        activation: str | None = None,
        condition: bool = True,
    ) -> None:
        matrix = weight if isinstance(weight, Quantized) else float32_range("weight", weight)
        if len(matrix.shape) != 2 or matrix.shape[1] > MAX_FEATURES:
            raise ValueError(
                f"weight must have shape (out, in), with in up to {MAX_FEATURES}; "
                f"got {matrix.shape}"
            )
        rows, depth = matrix.shape
        rest = _checked(rows, bias, activation)
        if isinstance(matrix, Quantized):
            if bits not in (8, matrix.bits) or group not in (None, matrix.group):
                raise ValueError(
                    f"bits={bits} and group={group} disagree with the Quantized weight's own"
                )
            self._hold(Memory.of(conditioning.from_quantized(matrix, **rest)))
            return
        if check_bits(bits) == 4 and group is None:
            group = _DEFAULT_GROUP
        size = 0 if group is None else conditioning.check_group(count("group", group), depth)
        self._hold(Memory.of(conditioning.from_floats(matrix, bits, size, condition, **rest)))

    def _hold(self, memory: Memory) -> None:
        if "_memory" in vars(self):
            raise AttributeError("Linear is immutable")
        form = memory.form
        self._set(_memory=memory, _layer=PreparedLayer(memory), _launches={}, _on_devices={})
        self._set(_own_launches=launches(self._layer.style, _OWN_THREADS))
        self._set(in_features=form.depth, out_features=form.rows, activation=form.activation)
        self._set(bits=form.bits, group=form.group or None)

    @classmethod
    def _holding(cls, memory: Memory) -> Linear:
        layer = cls.__new__(cls)
        layer._hold(memory)
        return layer

    def __call__(self, x: npt.ArrayLike) -> Any:
        """float16 gives float16, a bfloat16 tensor gives bfloat16, and other types give float32."""
        result = self._layer.repeat(self._own_launches, x)
        return self.run(x, _OWN_THREADS) if result is None else result

    def run(self, x: Any, team: Team, bare: bool = False) -> Any:
        """A call on the threads of `team`. `bare` leaves out the bias and the activation."""
        style = self._layer.style
        if bare:
            style = style._replace(biased=False, activation=None)
        else:
            if (known := self._launches.get(team)) is None:
                known = self._launches[team] = launches(style, team)
            if (result := self._layer.repeat(known, x)) is not None:
                return result
        if devices.is_cupy(x):
            return self._on_gpu(x, style)
        torch = sys.modules.get("torch")
        if torch and isinstance(x, torch.Tensor):
            with forking.lock:
                from lowgemm.api.tensors import apply

            return apply(self, x, style, team)
        rows = as_array("x", x)
        if rows.dtype.kind != "f":
            raise TypeError(f"x must hold floats, got type {rows.dtype}; for integers call matmul")
        with standard_floats():
            rows = rows if rows.dtype == _FLOAT16 else rows.astype(_FLOAT32, copy=False)
        return self._run(rows, style, team)

    def _run(self, x: Array, style: Style, team: Team) -> Array:
        assert x.dtype in (_FLOAT32, _FLOAT16, BFLOAT16)
        self._check_shape(x.shape)
        return self._layer.run(x, style, team)

    def _on_gpu(self, x: Any, style: Style) -> Any:
        with forking.lock:
            from lowgemm.api.gpu_linear import DeviceLayer
            from lowgemm.cuda import interop

        self._check_shape(tuple(x.shape))
        device = interop.device_of(x)
        if device not in self._on_devices:
            self._on_devices[device] = DeviceLayer(self._memory.weights(), device)
        return self._on_devices[device](x, style.biased, style.activation)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[-1:] != (self.in_features,) or len(shape) > MAX_DIMENSIONS:
            raise ValueError(
                f"x must have shape (..., {self.in_features}), "
                f"in at most {MAX_DIMENSIONS} dimensions; got {shape}"
            )

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._memory.data.nbytes

    @property
    def bias(self) -> Array:
        """A read-only copy."""
        return np.frombuffer(self._memory.vector("bias").tobytes(), _FLOAT32)

    @standard_floats()
    def dequantize(self) -> Array:
        """The float32 weight that the layer stands for."""
        return self._memory.weights().dequantize()

    @standard_floats()
    def with_finish(self, bias: npt.ArrayLike | None, activation: str | None) -> Linear:
        """A layer with the same quantized weight, and this bias and activation."""
        rest = _checked(self.out_features, bias, activation)
        return self._holding(Memory.of(dataclasses.replace(self._memory.weights(), **rest)))

    def state_dict(self) -> dict[str, Array]:
        """Copies, in plain arrays, that restore it on any CPU, in this and every later version."""
        return self._memory.weights().state()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Linear:
        return cls._holding(Memory.of(Weights.from_state(state)))

    __getstate__ = state_dict

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._hold(Memory.of(Weights.from_state(state)))

    def as_bytes(self) -> Array:
        """The whole layer, as the one array that it runs from. It must not be written to."""
        return self._memory.data

    @classmethod
    def from_bytes(cls, data: Array) -> Linear:
        """The reverse of `as_bytes`. It shares `data`, unless that is for another kind of CPU."""
        memory = Memory(data)
        return cls._holding(memory if memory.form.is_native else Memory.of(memory.weights()))

    @staticmethod
    def fingerprint(data: Array) -> bytes:
        """A few bytes that differ between any two different results of `as_bytes`."""
        return Memory(data).header

    def __repr__(self) -> str:
        options = {"bits": self.bits, "group": self.group, "activation": self.activation}
        shown = ", ".join(f"{name}={x!r}" for name, x in options.items() if x is not None)
        return f"Linear({self.in_features} -> {self.out_features}, {shown})"


def _checked(rows: int, bias: npt.ArrayLike | None, activation: str | None) -> dict[str, Any]:
    offsets = np.zeros(rows) if bias is None else float32_range("bias", bias)
    if offsets.shape not in ((), (rows,)):
        raise ValueError(f"bias must have shape ({rows},), got {offsets.shape}")
    return {
        "bias": np.broadcast_to(offsets, rows).astype(np.float32),
        "activation": one_of("activation", activation, (None, *ACTIVATIONS)),
    }
