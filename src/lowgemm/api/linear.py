"""`Linear`: floats in and out, int8 inside."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import conditioning, multiply
from lowgemm.api.checks import layer_input
from lowgemm.api.layer import Layer, checked_finish
from lowgemm.api.plan import Plan, plan
from lowgemm.cpu import isa
from lowgemm.cpu.binding import entry
from lowgemm.cpu.layer_memory import Memory
from lowgemm.dispatch import backends
from lowgemm.dispatch.registry import Choice
from lowgemm.model import devices
from lowgemm.model.arguments import as_array, count
from lowgemm.model.call import Context
from lowgemm.model.epilogue import STORE, Operation
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.quantized import Quantized, float32_range
from lowgemm.model.stages import Stage, activating
from lowgemm.model.weights import MAX_FEATURES, Weights

_CONTEXT = Context({})
_DEFAULT_GROUP = 32  # at 4 bits
_RESTORE = Operation("restore", ("scale", "centred", "bias"))


class Linear(Layer):
    """`activation(x @ weight.T + bias)`, with the weight and each row of `x` quantized.

    A row's result depends on that row alone. A NaN or an infinity makes its whole row NaN.
    A layer is immutable.

    Args:
        weight: Of shape (out, in). A `Quantized` one is used as it is given.
        bits: 8; 7, which is faster for many rows; or 4, which is lossy.
        group: Give each run of this many inputs its own scale; a multiple of 8. At 4 bits it
            defaults to 32.
        activation: "relu", "relu6", "gelu", "gelu_tanh" or "silu".
        condition: Centre, balance and rotate a float weight, which keeps outliers in `x` harmless.
    """

    __module__ = "lowgemm"
    in_features: int
    out_features: int
    group: int | None
    _memory_type, _weights_type = Memory, Weights
    _memory: Memory
    _matrix: PackedMatrix
    _stage: Stage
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
        if not isinstance(weight, Quantized):
            matrix = float32_range("weight", weight)
            self._hold(Memory.of(_from_floats(matrix, bits, group, bias, activation, condition)))
            return
        rest = checked_finish(_sizes(weight)[0], bias, activation)
        if bits not in (8, weight.bits) or group not in (None, weight.group):
            raise ValueError(
                f"bits={bits} and group={group} disagree with the Quantized weight's own"
            )
        self._hold(Memory.of(conditioning.from_quantized(weight, **rest)))

    @classmethod
    @standard_floats()
    def sharing_input(
        cls,
        weights: Sequence[npt.ArrayLike],
        biases: Sequence[Any],
        *,
        bits: int = 8,
        group: int | None = None,
        for_this_cpu: bool = False,
    ) -> list[Linear]:
        """Layers that are conditioned as one, so that a graph can quantize their input once.

        If they are `for_this_cpu` and it has only AVX2, 8-bit weights take steps about a third
        coarser, which a faster kernel allows. Such layers still give the same bits on any CPU.
        """
        for_avx2 = for_this_cpu and bits == 8 and not group and isa.gains_from_small_pairs()
        parts = [float32_range("weight", x) for x in weights]
        stacked = np.concatenate(parts) if parts[1:] else parts[0]
        whole, start, layers = _from_floats(stacked, bits, group, small_pairs=for_avx2), 0, []
        for part, bias in zip(parts, biases, strict=True):
            rows, start = slice(start, start + len(part)), start + len(part)
            own = dataclasses.replace(whole.rows(rows), **checked_finish(len(part), bias, None))
            layers.append(cls._holding(Memory.of(own)))
        return layers

    def _hold(self, memory: Memory) -> None:
        super()._hold(memory)
        form = memory.form
        self._set(_matrix=memory.matrix(), _stage=_stage(memory), _on_devices={})
        self._set(in_features=form.depth, out_features=form.rows, group=form.group or None)

    def __call__(self, x: npt.ArrayLike) -> Any:
        """float16 and bfloat16 give their own type, and other types give float32."""
        result = entry.enter(_CONTEXT, x, self._matrix, None, 0, 0, None, self._stage)
        return self.run(x, _CONTEXT) if result is None else result

    def run(self, x: Any, context: Context, bare: bool = False) -> Any:
        """A call on the threads of a context. `bare` leaves out the bias and the activation."""
        stage = self._bare_stage if bare else self._stage
        if (result := entry.enter(context, x, self._matrix, None, 0, 0, None, stage)) is not None:
            return result
        x = _readable(x)
        x = layer_input(x, self.in_features) if isinstance(x, np.ndarray) else x
        result = multiply.run(context, x, self._matrix_beside(x), None, 0, 0, None, stage)
        return result.to(x.dtype) if hasattr(x, "is_cpu") else result  # for a float64 tensor

    def plan(self, x: npt.ArrayLike, *, kernel: Choice = None, tune: bool = False) -> Plan:
        """As `lowgemm.plan`, for this layer. The plan is called with `x` alone."""
        rows, weights = _readable(x), self._matrix_beside(x)
        return plan(rows, weights, output=self._stage, kernel=kernel, tune=tune)

    @functools.cached_property
    def _bare_stage(self) -> Stage:
        return _stage(self._memory, bare=True)

    def _matrix_beside(self, x: Any) -> Any:
        if not devices.on_gpu(x):
            return self._matrix
        if (device := str(x.device)) not in self._on_devices:
            self._on_devices[device] = backends.gpu().pack_weights(self._memory.weights(), x)
        return self._on_devices[device]

    @property
    def bias(self) -> Array:
        """A read-only copy."""
        return np.frombuffer(self._memory.vector("bias").tobytes(), np.float32)

    @standard_floats()
    def with_finish(self, bias: npt.ArrayLike | None, activation: str | None) -> Linear:
        """A layer with the same quantized weight, and this bias and activation."""
        rest = checked_finish(self.out_features, bias, activation)
        return self._holding(Memory.of(dataclasses.replace(self._memory.weights(), **rest)))

    def __repr__(self) -> str:
        options = {"bits": self.bits, "group": self.group, "activation": self.activation}
        shown = ", ".join(f"{name}={x!r}" for name, x in options.items() if x is not None)
        return f"Linear({self.in_features} -> {self.out_features}, {shown})"


def _sizes(weight: Any) -> tuple[int, ...]:
    if len(weight.shape) != 2 or weight.shape[1] > MAX_FEATURES:
        raise ValueError(
            f"weight must have shape (out, in), with in up to {MAX_FEATURES}; got {weight.shape}"
        )
    return tuple(weight.shape)


def _from_floats(
    weight: Array,
    bits: int,
    group: int | None,
    bias: npt.ArrayLike | None = None,
    activation: str | None = None,
    condition: bool = True,
    small_pairs: bool = False,
) -> Weights:
    rows, depth = _sizes(weight)
    rest = checked_finish(rows, bias, activation)
    if conditioning.check_bits(bits, group) == 4 and group is None:
        group = _DEFAULT_GROUP
    size = 0 if group is None else conditioning.check_group(count("group", group), depth)
    return conditioning.from_floats(weight, bits, size, condition, small_pairs, **rest)


def _stage(memory: Memory, bare: bool = False) -> Stage:
    operations = [_RESTORE, *activating(None if bare else memory.form.activation), STORE]
    vectors = {name: memory.vector(name) for name in _RESTORE.operands[: 2 if bare else 3]}
    return Stage(operations, None, memory.form.source, memory.for_source(), **vectors)


def _readable(x: Any) -> Any:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(x, torch.Tensor)):
        return x if devices.on_gpu(x) else as_array("x", x)
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("x requires grad, but a quantized layer has none; use torch.no_grad()")
    if not (x.is_cpu or x.is_cuda):
        raise ValueError(f"x is on {x.device}, but a layer runs on the CPU or a CUDA device")
    return x.detach()
