"""The module that takes a linear layer's place."""

from __future__ import annotations

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lowgemm.api.linear import Linear
from lowgemm.api.tensors import apply
from lowgemm.cpu.linear.layer import launches
from lowgemm.torch.threads import team_of
from lowgemm.torch.weight import StandInWeight

# An operator takes only tensors and numbers, so it is told which module to run by a number.
_modules: weakref.WeakValueDictionary[int, QuantizedLinear] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("lowgemm::linear", mutates_args=())
def _linear(x: Tensor, number: int, out_features: int) -> Tensor:
    return _modules[number].run(x.detach())


@_linear.register_fake
def _(x: Tensor, number: int, out_features: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


@torch.library.custom_op("lowgemm::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, in_features: int) -> Tensor:
    """An operator of its own, so that a backward pass compiles, and fails only when run."""
    raise RuntimeError(
        "a layer quantized by lowgemm is for inference and has no backward pass; "
        "train the float model, or keep the layer in it with skip="
    )


@_no_gradient.register_fake
def _(gradient: Tensor, in_features: int) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], in_features))


def _remember_width(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.in_features = inputs[0].shape[-1]


_linear.register_autograd(
    lambda ctx, gradient: (_no_gradient(gradient, ctx.in_features), None, None),
    setup_context=_remember_width,
)


@torch.library.custom_op("lowgemm::weight", mutates_args=())
def _weight(like: Tensor, number: int, out_features: int, in_features: int) -> Tensor:
    return _modules[number].dequantize()


@_weight.register_fake
def _(like: Tensor, number: int, out_features: int, in_features: int) -> Tensor:
    return like.new_empty((out_features, in_features))


class QuantizedLinear(nn.Module):
    """Runs a `lowgemm.Linear`. It has no parameters; its state dict is the layer's.

    `weight` and `bias` are there for modules that read them, and are read-only.
    """

    __module__ = "lowgemm.torch"
    _like: Tensor
    error = math.nan  # as `quantize` measured it

    def __init__(
        self,
        layer: Linear,
        *,
        dtype: torch.dtype = torch.float32,
        has_bias: bool = True,
        transposed: bool = False,
    ) -> None:
        """`transposed` is for Hugging Face's `Conv1D`, whose weight has the shape (in, out)."""
        super().__init__()
        self.layer, self.has_bias, self.transposed = layer, has_bias, transposed
        self.in_features, self.out_features = layer.in_features, layer.out_features
        # Empty, and there to follow the model through `.to()`.
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)
        self._enrol()

    def _enrol(self) -> None:
        self._number = next(_numbers)
        _modules[self._number] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._enrol()

    def forward(self, x: Tensor) -> Tensor:
        recorded = torch.compiler.is_compiling() or torch._C._get_tracing_state()
        if recorded or (x.requires_grad and torch.is_grad_enabled()):
            result: Tensor = _linear(x, self._number, self.out_features)
            return result
        prepared, team = self.layer._layer, team_of(torch.get_num_threads())
        done: Tensor | None = prepared.repeat(launches(prepared.style, team), x)
        return self.run(x) if done is None else done

    def run(self, x: Tensor, bare: bool = False) -> Tensor:
        """`bare` leaves out the bias and the activation."""
        layer = self.layer
        style = (
            layer._layer.style._replace(biased=False, activation=None)
            if bare
            else layer._layer.style
        )
        return apply(layer, x, style, team_of(torch.get_num_threads()))

    def dequantize(self) -> Tensor:
        """The weight that it stands for, of shape (out, in)."""
        return torch.from_numpy(self.layer.dequantize()).to(self._like).contiguous()

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # dropped from the graph where only its type is read
            weight: Tensor = _weight(self._like, self._number, self.out_features, self.in_features)
            return weight.T if self.transposed else weight
        return StandInWeight(self, self.transposed)

    @property
    def bias(self) -> Tensor | None:
        return torch.from_numpy(self.layer.bias).to(self._like) if self.has_bias else None

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, array in self.layer.state_dict().items():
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
        if "format" not in stored:
            missing_keys.append(f"{prefix}format")
            unexpected_keys.extend(prefix + name for name in stored)
            return
        try:
            layer = Linear.from_state_dict(
                {name: x.numpy(force=True) for name, x in stored.items()}
            )
        except (ValueError, TypeError) as error:
            error_msgs.append(f"in {prefix!r}, {error}")
            return
        ours, theirs = ((x.in_features, x.out_features, x.activation) for x in (self.layer, layer))
        if ours != theirs:
            error_msgs.append(f"{prefix!r} is {self.layer}, but the state dict holds {layer}")
            return
        self.layer = layer

    def extra_repr(self) -> str:
        return repr(self.layer).removeprefix("Linear(").removesuffix(")")
