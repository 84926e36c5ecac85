"""What the modules that take the place of torch's layers share."""

from __future__ import annotations

import abc
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lowgemm.api.linear import Linear
from lowgemm.torch import operators
from lowgemm.torch.stand_in import StandIn

# Saved as "weight". Loaders only warn of a missing key, and would leave a float model with random
# weights. A key of the wrong shape is an error to them all, with or without lowgemm.
_NOT_A_WEIGHT = b"quantized by lowgemm: call lowgemm.torch.quantize, and then load_state_dict"

# transformers' `tie_weights` looks for parameters and buffers whose names start with "weight" or
# "bias", and assigns to those. These empty buffers are found, and pass the assignment on.
_TIE_POINTS = {"weight_tie": "weight", "bias_tie": "bias"}


def _is_recording() -> bool:
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def _autocast(result: Tensor) -> Tensor:
    device = result.device.type
    applies = torch.is_autocast_enabled(device) and result.dtype != torch.float64
    return result.to(torch.get_autocast_dtype(device)) if applies else result


class QuantizedLayer(nn.Module, abc.ABC):
    """Runs one of lowgemm's layers. It has no parameters; its state dict is the layer's.

    `weight` and `bias` can be read, or replaced whole; a new weight is quantized as the old was.
    """

    layer: Any
    has_bias: bool
    _like: Tensor
    # The layer's own bytes, for recorded graphs. As a buffer, `.to()` and `.type()` would alter it.
    _memory: Tensor
    transposed = False
    fuse = True  # whether a compiled graph may fuse it with its neighbours
    error = worst_error = math.nan  # see `measure`

    def __init__(self, layer: Any, dtype: torch.dtype, has_bias: bool) -> None:
        super().__init__()
        self.layer, self.has_bias = layer, has_bias
        # Empty, and there to follow the model through `.to()`.
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)
        self._add_tie_points()

    def _add_tie_points(self) -> None:
        for name in _TIE_POINTS:
            self.register_buffer(name, self._like.new_empty(0), persistent=False)

    @abc.abstractmethod
    def shape_of(self, part: str) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _run(self, x: Tensor, as_operator: bool) -> Tensor: ...

    @abc.abstractmethod
    def _quantized(self, weight: Tensor) -> Any:
        """A layer like this one's, with that weight."""

    @abc.abstractmethod
    def _errors(self, weight: Tensor) -> Tensor:
        """The root mean square of each output's error, with no bias, on standard normal inputs."""

    def forward(self, x: Tensor) -> Tensor:
        # A dispatch mode, such as that of `make_fx`, sees only operators.
        is_seen = _is_recording() or is_in_torch_dispatch_mode()
        result = self._run(x, is_seen or (x.requires_grad and torch.is_grad_enabled()))
        if torch._C._is_any_autocast_enabled():  # far quicker than asking about x's device
            return _autocast(result)
        return result

    def measure(self, weight: Tensor) -> None:
        """Record the errors against a float `weight` with outputs first, on standard normal inputs.

        `error` is that of all outputs together, and `worst_error` that of the worst, each relative
        to what the weights would give on average. The bias and the activation are left out.
        """
        weight = weight.detach().float().cpu()
        errors, rows = self._errors(weight), weight.flatten(1)
        sizes = torch.from_numpy(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)))
        self.error = float((errors.norm() / sizes.norm()).nan_to_num())
        self.worst_error = float((errors / sizes).nan_to_num().numpy().max(initial=0))

    # Reading and replacing the weight and the bias

    def dequantize(self) -> Tensor:
        """The weight that it stands for, with its outputs first."""
        return operators.floats_of(self.layer, "weight", self._like).view(self.shape_of("weight"))

    def _read(self, part: str, transposed: bool) -> Tensor:
        if not _is_recording():
            return StandIn(self, part, transposed)
        # A graph drops this where only the type or the shape is read.
        is_conv = len(self.shape_of("weight")) > 2
        values: Tensor = operators.floats(
            self._memory, part, self._like, self.shape_of(part), is_conv
        )
        return values.T if transposed else values

    @property
    def weight(self) -> Tensor:
        return self._read("weight", self.transposed)

    @property
    def bias(self) -> Tensor | None:
        return self._read("bias", False) if self.has_bias else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TIE_POINTS and value.numel():
            setattr(self, _TIE_POINTS[name], value)
        elif name == "weight":
            self._set_weight(value)
        elif name == "bias":
            bias = value.dense() if isinstance(value, StandIn) else value
            self._hold(self.layer.with_finish(bias, self.layer.activation))
            self.has_bias = bias is not None
        elif name == "layer":
            self._hold(value)
            self.error = self.worst_error = math.nan
        else:
            super().__setattr__(name, value)

    def _hold(self, layer: Any) -> None:
        vars(self).update(_memory=operators.memory_of(layer), layer=layer)

    def _set_weight(self, value: Tensor) -> None:
        old, shape = self.layer, self.weight.shape
        if not isinstance(value, Tensor) or value.shape != shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            raise ValueError(f"weight must be a tensor of shape {tuple(shape)}, got {found!r}")
        is_ours = isinstance(value, StandIn) and value.transposed == self.transposed
        if is_ours and isinstance(value.layer, Linear):  # type: ignore[attr-defined]
            # It takes no second rounding.
            self.layer = value.layer.with_finish(old.bias, old.activation)  # type: ignore[attr-defined]
            return
        weight = (value.T if self.transposed else value).detach().clone()
        self.layer = self._quantized(weight)
        self.measure(weight)

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: x for name, x in state.items() if name != "_memory"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self.layer)
        self._add_tie_points()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        arrays = self.layer.state_dict() | {"weight": np.array(list(_NOT_A_WEIGHT), np.uint8)}
        for name, array in arrays.items():
            destination[prefix + name] = torch.from_numpy(array).contiguous()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {
            key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)
        }
        if not self._is_whole(stored):
            missing_keys.append(f"{prefix}format")
        try:
            if stored:  # even without `strict`, values that are given must not be ignored
                self._load(stored)
        except (ValueError, TypeError) as error:
            error_msgs.append(f"in {prefix!r}, {error}")

    def _is_whole(self, stored: dict[str, Any]) -> bool:
        return "format" in stored

    def _fits(self, layer: Any) -> bool:
        return bool(operators.shape_of(layer) == operators.shape_of(self.layer))

    def _load(self, stored: dict[str, Any]) -> None:
        if "format" not in stored:
            raise ValueError(
                f"the state dict has {list(stored)}, which is not a whole quantized layer; "
                "load float weights before quantizing"
            )
        old = self.layer
        layer = type(old).from_state_dict({name: _as_array(x) for name, x in stored.items()})
        if not self._fits(layer) or len({old.activation, layer.activation} - {None}) > 1:
            raise ValueError(f"the layer is {old}, but the state dict holds {layer}")
        # Version 0.1 moved an activation from the next module into the layer. Where it sits is a
        # matter of the model, which a state dict does not change.
        if layer.activation != old.activation:
            layer = layer.with_finish(layer.bias, old.activation)
        self.layer, self.has_bias = layer, self.has_bias or bool(layer.bias.any())

    def extra_repr(self) -> str:
        return repr(self.layer).partition("(")[2].removesuffix(")")


def _as_array(stored: Any) -> Any:
    if not isinstance(stored, Tensor):
        return stored
    if stored.dtype == torch.bfloat16:  # NumPy has no such type
        raise TypeError("a quantized layer's state cannot be cast to another type; got bfloat16")
    return stored.numpy(force=True)
