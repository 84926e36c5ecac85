"""What the modules that take the place of torch's layers share."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from lowgemm.api.conditioning import row_norms
from lowgemm.api.linear import Linear
from lowgemm.torch import operators, stored
from lowgemm.torch.stand_in import StandIn

# transformers' `tie_weights` looks for parameters and buffers whose names start with "weight" or
# "bias", and assigns to those. These empty buffers are found, and pass the assignment on.
_TIE_POINTS = {"weight_tie": "weight", "bias_tie": "bias"}
_NO_MEMORY = torch.empty(0, dtype=torch.uint8, device="cpu")


def _is_recording() -> bool:
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def needs_operator(x: Tensor) -> bool:
    """A graph that is being recorded, a dispatch mode and autograd see only operators."""
    is_seen = _is_recording() or is_in_torch_dispatch_mode()
    return is_seen or (x.requires_grad and torch.is_grad_enabled())


def autocast(result: Tensor) -> Tensor:
    if not torch._C._is_any_autocast_enabled():  # far quicker than asking about a device
        return result
    device = result.device.type
    applies = torch.is_autocast_enabled(device) and result.dtype != torch.float64
    return result.to(torch.get_autocast_dtype(device)) if applies else result


@dataclass(frozen=True)
class Pending:
    """Stands for a layer of a model that was quantized on the meta device, until one is loaded."""

    out_features: int
    in_features: int
    bits: int
    group: int | None
    count: int = 1  # of experts
    form: Any = None  # of a convolution
    activation = bias = None
    nbytes = 0

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("the layer has no weights yet; call load_state_dict(state, assign=True)")

    run = rows = dequantize = with_finish = _refuse

    def __repr__(self) -> str:
        return f"Pending({self.form or f'{self.in_features} -> {self.out_features}'}, not loaded)"


class QuantizedLayer(nn.Module, abc.ABC):
    """Runs one of lowgemm's layers. It has no parameters; its state dict is the layer's.

    `weight` and `bias` can be read, or replaced whole; a new weight is quantized as the old was.
    """

    layer: Any
    layer_type: ClassVar[Any]
    has_bias: bool
    _like: Tensor
    # The layer's own bytes, for recorded graphs. As a buffer, `.to()` and `.type()` would alter it.
    _memory: Tensor
    transposed = False
    adds_bias = True  # whether it applies that of its layer
    fuse = True  # whether a compiled graph may fuse it with its neighbours
    error = worst_error = math.nan  # see `measure`
    is_tied = False  # whether it may hold the layer of an embedding, which is then stored once
    loads_floats = False  # whether a float layer's state is quantized, and not refused
    _is_hf_initialized = True  # so that transformers does not fill it with random numbers

    def __init__(self, layer: Any, dtype: torch.dtype, has_bias: bool) -> None:
        nn.Module.__init__(self)  # and not that of the float layer that a subclass counts as
        self.layer, self.has_bias = layer, has_bias
        # Empty, and there to follow the model through `.to()`.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)
        self._add_tie_points()

    def _add_tie_points(self) -> None:
        for name in _TIE_POINTS:
            self.register_buffer(name, self._like.new_empty(0), persistent=False)

    @abc.abstractmethod
    def shape_of(self, part: str) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _quantized(self, weight: Tensor) -> Any:
        """A layer like this one's, with that weight."""

    @abc.abstractmethod
    def _errors(self, weight: Tensor) -> Tensor:
        """The root mean square of each output's error, with no bias, on standard normal inputs."""

    def measure(self, weight: Tensor) -> None:
        """Record the errors against a float `weight` with outputs first, on standard normal inputs.

        `error` is that of all outputs together, and `worst_error` that of the worst, each relative
        to what the weights would give on average. The bias and the activation are left out.
        """
        weight = weight.detach().cpu()
        errors = self._errors(weight).double()
        sizes = torch.from_numpy(row_norms(weight.flatten(1)))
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
        memory = _NO_MEMORY if isinstance(layer, Pending) else operators.memory_of(layer)
        vars(self).update(_memory=memory, layer=layer)

    def _set_weight(self, value: Tensor) -> None:
        old, shape = self.layer, self.weight.shape
        if not isinstance(value, Tensor) or value.shape != shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            raise ValueError(f"weight must be a tensor of shape {tuple(shape)}, got {found!r}")
        is_ours = isinstance(value, StandIn) and value.transposed == self.transposed
        if is_ours and isinstance(value.layer, Linear):  # type: ignore[attr-defined]
            # It takes no second rounding.
            if value.layer is old:  # type: ignore[attr-defined]
                return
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
        if isinstance(self.layer, Pending):
            destination[prefix + "weight"] = torch.empty(0, device="meta")
            return
        marker = stored.marker_of(arrays := self.layer.state_dict())
        if self.is_tied and marker in map(stored.marker_in, destination.values()):
            arrays = {"bias": arrays["bias"]} if self.has_bias else {}
        for name, array in arrays.items():
            destination[prefix + name] = torch.from_numpy(array).contiguous()
        destination[prefix + "weight"] = stored.as_tensor(marker)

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
        own = {
            key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)
        }
        are_floats = all(isinstance(x, Tensor) and x.is_floating_point() for x in own.values())
        takes_floats = self.loads_floats or isinstance(self.layer, Pending)
        try:
            if own and takes_floats and are_floats and "format" not in own:
                needed = ["weight", *["bias"] * self.has_bias]
                missing_keys += [prefix + name for name in needed if name not in own]
                for name in (x for x in needed if x in own):
                    setattr(self, name, own[name])
            elif own:  # even without `strict`, values that are given must not be ignored
                self.take(self._layer_in(own))
            else:
                missing_keys.append(f"{prefix}format")
        except (ValueError, TypeError) as error:
            error_msgs.append(f"in {prefix!r}, {error}")

    def _layer_in(self, state: dict[str, Any]) -> Any:
        marker = stored.marker_in(state.get("weight"))
        if "format" in state:
            layer = self.layer_type.from_state_dict(
                {name: _as_array(x) for name, x in state.items()}
            )
            stored.loaded[marker or b""] = layer
        elif not marker:
            raise ValueError(
                f"the state dict has {list(state)}, which is not a whole quantized layer; "
                "load float weights before quantizing"
            )
        elif not (layer := stored.loaded.get(marker)):
            raise ValueError(
                "the layer is stored with the embedding that it is tied to; load that too"
            )
        return layer

    def take(self, layer: Any) -> None:
        """A stored layer, if it has this one's sizes."""
        old = self.layer
        fits = isinstance(layer, self.layer_type) and self._fits(layer)
        if not fits or len({old.activation, layer.activation} - {None}) > 1:
            raise ValueError(f"the layer is {old}, but the state dict holds {layer}")
        # Version 0.1 moved an activation from the next module into the layer. Where it sits is a
        # matter of the model, which a state dict does not change.
        if layer.activation != old.activation:
            layer = layer.with_finish(layer.bias, old.activation)
        self.layer = layer
        self.has_bias |= self.adds_bias and bool(layer.bias.any())

    def _fits(self, layer: Any) -> bool:
        return bool(operators.shape_of(layer) == operators.shape_of(self.layer))

    def extra_repr(self) -> str:
        return repr(self.layer).partition("(")[2].removesuffix(")")


def _as_array(stored: Any) -> Any:
    if not isinstance(stored, Tensor):
        return stored
    if stored.dtype == torch.bfloat16:  # NumPy has no such type
        raise TypeError("a quantized layer's state cannot be cast to another type; got bfloat16")
    return stored.numpy(force=True)
