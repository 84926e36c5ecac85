"""`Linear`: floats in and out, int8 inside."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import conditioning
from lowgemm.cpu.linear.layer import PreparedLayer, Style, Team, launches
from lowgemm.model import devices, forking
from lowgemm.model.numbers import as_array, count, finite_floats, one_of
from lowgemm.model.problem import BFLOAT16, MAX_DIMENSIONS, Array
from lowgemm.model.quantized import Quantized, check_bits
from lowgemm.model.stages import ACTIVATIONS
from lowgemm.model.weights import MAX_FEATURES, Weights

_DEFAULT_GROUP = 32  # at 4 bits
_FLOAT32, _FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)


class Linear:
    """`activation(x @ weight.T + bias)`, with the weight and each row of `x` quantized.

    A row's result depends on that row alone. A NaN or an infinity makes its whole row NaN.

    Args:
        weight: Of shape (out, in). A `Quantized` one is used as it is given.
        bits: 8, or 4, which is lossy.
        group: Give each run of this many inputs its own scale; a multiple of 8. At 4 bits it
            defaults to 32.
        activation: "relu", "relu6", "gelu", "gelu_tanh" or "silu".
        condition: Centre, balance and rotate a float weight, which keeps outliers in `x` harmless.
    """

    __module__ = "lowgemm"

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
        matrix = weight if isinstance(weight, Quantized) else finite_floats("weight", weight)
        if len(matrix.shape) != 2 or matrix.shape[1] > MAX_FEATURES:
            raise ValueError(
                f"weight must have shape (out, in), with in up to {MAX_FEATURES}; "
                f"got {matrix.shape}"
            )
        rows, depth = matrix.shape
        offsets = np.zeros(rows) if bias is None else finite_floats("bias", bias)
        if offsets.shape not in ((), (rows,)):
            raise ValueError(f"bias must have shape ({rows},), got {offsets.shape}")
        rest = {
            "bias": np.broadcast_to(offsets, rows).astype(np.float32),
            "activation": one_of("activation", activation, (None, *ACTIVATIONS)),
        }
        if isinstance(matrix, Quantized):
            if bits not in (8, matrix.bits) or group not in (None, matrix.group):
                raise ValueError(
                    f"bits={bits} and group={group} disagree with the Quantized weight's own"
                )
            self._set(conditioning.from_quantized(matrix, **rest))
            return
        if check_bits(bits) == 4 and group is None:
            group = _DEFAULT_GROUP
        size = 0 if group is None else conditioning.check_group(count("group", group), depth)
        self._set(conditioning.from_floats(matrix, bits, size, condition, **rest))

    def _set(self, weights: Weights) -> None:
        self._layer = layer = PreparedLayer(weights)
        self._on_devices: dict[Any, Any] = {}
        self._launches = launches(layer.style, Team())
        self.out_features, self.in_features = layer.shape
        self.bits, self.group, self.activation = (
            weights.bits,
            weights.group or None,
            weights.activation,
        )

    def __call__(self, x: npt.ArrayLike) -> Any:
        """float16 gives float16, a bfloat16 tensor gives bfloat16, and other types give float32."""
        if (result := self._layer.repeat(self._launches, x)) is not None:
            return result
        if devices.is_cupy(x):
            return self._on_gpu(x, self._layer.style)
        torch = sys.modules.get("torch")
        if torch and isinstance(x, torch.Tensor):
            with forking.lock:
                from lowgemm.api.tensors import apply

            return apply(self, x, self._layer.style, Team())
        rows = as_array("x", x)
        if rows.dtype.kind != "f":
            raise TypeError(f"x must hold floats, got type {rows.dtype}; for integers call matmul")
        return self._run(
            rows if rows.dtype == _FLOAT16 else rows.astype(_FLOAT32, copy=False),
            self._layer.style,
            Team(),
        )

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
            self._on_devices[device] = DeviceLayer(self._layer.weights(), device)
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
        return self._layer.nbytes

    @property
    def bias(self) -> Array:
        return self._layer.vector("bias")

    def dequantize(self) -> Array:
        """The float32 weight that the layer stands for."""
        return self._layer.weights().dequantize()

    def state_dict(self) -> dict[str, Array]:
        """Plain arrays that restore this layer on any CPU, in this and every later version."""
        return self._layer.weights().state()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Linear:
        layer = cls.__new__(cls)
        layer.__setstate__(state)
        return layer

    __getstate__ = state_dict

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._set(Weights.from_state(state))

    def __repr__(self) -> str:
        options = {"bits": self.bits, "group": self.group, "activation": self.activation}
        shown = ", ".join(f"{name}={x!r}" for name, x in options.items() if x is not None)
        return f"Linear({self.in_features} -> {self.out_features}, {shown})"
