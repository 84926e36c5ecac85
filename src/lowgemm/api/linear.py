"""`Linear`: floats in and out, int8 inside."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import conditioning, given_weights, multiply
from lowgemm.api.checks import layer_input
from lowgemm.api.layer import Layer, checked_finish
from lowgemm.api.plan import Plan, plan
from lowgemm.cpu import isa
from lowgemm.cpu.binding import entry
from lowgemm.cpu.layer_memory import Memory
from lowgemm.dispatch import backends
from lowgemm.dispatch.registry import Choice
from lowgemm.model import devices
from lowgemm.model.arguments import as_array
from lowgemm.model.call import Context
from lowgemm.model.epilogue import STORE, Operation
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array
from lowgemm.model.packed import PackedMatrix
from lowgemm.model.quantized import Quantized
from lowgemm.model.stages import Stage, activating
from lowgemm.model.weights import Weights

_CONTEXT = Context({})
_RESTORE = Operation("restore", ("scale", "centred", "bias"))


class Linear(Layer):
    """`activation(x @ weight.T + bias)`, with the weight and each row of `x` quantized.

    A row's result depends on that row alone. A NaN or an infinity makes its whole row NaN.
    A layer is immutable.

    Args:
        weight: Of shape (out, in). A `Quantized` one is used as it is given.
        bits: 8; 7, which is faster for many rows; or 6, 5 or 4, which are smaller and lossy.
        group: Give each run of this many inputs its own scale; a multiple of 8, or at 6 and 5 bits
            of 16 and 32. It defaults to 64 at 6 and 5 bits, and to 32 at 4.
        activation: "relu", "relu6", "gelu", "gelu_tanh" or "silu".
        condition: Centre, balance and rotate a float weight, which keeps outliers in `x` harmless.
            With a `Quantized` weight that has groups, give each group of `x` its own scale.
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
            weights = conditioning.from_floats([weight], bits, group, condition)
        elif bits in (8, weight.bits) and group in (None, weight.group):
            weights = given_weights.from_quantized(weight, condition)
        else:
            raise ValueError(
                f"bits={bits} and group={group} disagree with the Quantized weight's own"
            )
        self._hold(Memory.of(with_finish(weights, bias, activation)))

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
        small_sums = for_this_cpu and gains_from_small_sums(bits, group)
        whole = conditioning.from_floats(weights, bits, group, small_sums=small_sums)
        ends = itertools.pairwise([0, *itertools.accumulate(map(len, weights))])  # type: ignore[arg-type]
        parts = (whole.rows(slice(*x)) for x in ends)
        return [cls.of(with_finish(*x, None)) for x in zip(parts, biases, strict=True)]

    def _hold(self, memory: Memory) -> None:
        if (form := memory.form).parts > 1:
            raise ValueError(f"the layer is {form.parts} experts, and not a Linear")
        super()._hold(memory)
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
        offsets = checked_finish(self.out_features, bias, activation)["bias"]
        if activation == self.activation and np.array_equal(offsets, self.bias):
            return self
        return self.of(with_finish(self._memory.weights(), bias, activation))

    @standard_floats()
    def rows(self, numbers: Array) -> Array:
        """Those rows of `dequantize()`, for an embedding. The numbers must be in range."""
        return self._memory.weights(numbers).dequantize()

    def __repr__(self) -> str:
        options = {"bits": self.bits, "group": self.group, "activation": self.activation}
        shown = ", ".join(f"{name}={x!r}" for name, x in options.items() if x is not None)
        return f"Linear({self.in_features} -> {self.out_features}, {shown})"


def gains_from_small_sums(bits: int, group: int | None) -> bool:
    return bits == 8 and not group and isa.gains_from_small_sums()


def with_finish(weights: Weights, bias: npt.ArrayLike | None, activation: str | None) -> Weights:
    return dataclasses.replace(weights, **checked_finish(len(weights.codes), bias, activation))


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
