"""The modules that take the place of transformers' stacked experts."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from lowgemm.api import conditioning
from lowgemm.api.experts import Experts
from lowgemm.model.float_mode import standard_floats
from lowgemm.torch import operators
from lowgemm.torch.linear import probe_errors
from lowgemm.torch.module import QuantizedLayer, needs_operator

_FLAGS = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def stacks_of(module: nn.Module) -> tuple[str, ...]:
    """The names of its two stacks of weights, if it follows transformers' interface for experts."""
    if not all(hasattr(module, x) for x in _FLAGS):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    own = {name.removesuffix("_bias") for name, _ in module.named_parameters()}
    return names if own == set(names) and len(getattr(module, names[0])) > 1 else ()


def matrices_of(module: Any, name: str) -> Tensor:
    """(experts, out, in)"""
    stack: Tensor = getattr(module, name).detach()
    return stack.mT if module.is_transposed else stack


@standard_floats()
def layer_for(matrices: Tensor, bits: int, group: int | None, small_sums: bool = False) -> Experts:
    weights = conditioning.from_floats([matrices.flatten(0, 1)], bits, group, True, small_sums)
    return Experts.of(dataclasses.replace(weights, parts=len(matrices)))


class QuantizedStack(QuantizedLayer):
    """One matrix for each expert. Its `weight` has them each below the last."""

    __module__ = "lowgemm.torch"
    layer: Experts
    layer_type, loads_floats = Experts, True
    adds_bias = False

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self.layer.count * self.layer.out_features, self.layer.in_features

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        result: Tensor
        if needs_operator(x):
            result = operators.grouped_linear(x, self._memory, experts, self.layer.out_features)
        else:
            result = operators.routed(self.layer, x, experts)
        return result

    def _quantized(self, weight: Tensor) -> Any:
        return layer_for(
            weight.unflatten(0, (self.layer.count, -1)), self.layer.bits, self.layer.group
        )

    def _errors(self, weight: Tensor) -> Tensor:
        def errors(number: int, matrix: Tensor) -> Tensor:
            return probe_errors(
                matrix, lambda x, context: self.layer.run(x, [number] * len(x), context)
            )

        return torch.cat([errors(*x) for x in enumerate(weight.chunk(self.layer.count))])

    def _fits(self, layer: Any) -> bool:
        return super()._fits(layer) and layer.count == self.layer.count


class QuantizedExperts(nn.Module):
    """Sorts rows by their experts, and takes them through two grouped products."""

    __module__ = "lowgemm.torch"
    _is_hf_initialized = True
    _shell: Any

    def __init__(self, original: Any, layers: list[Any]) -> None:
        super().__init__()
        self.stacks, self.num_experts = stacks_of(original), layers[0].count
        for name, layer in zip(self.stacks, layers, strict=True):
            self.add_module(name, QuantizedStack(layer, getattr(original, name).dtype, False))
            self.register_parameter(f"{name}_bias", getattr(original, f"{name}_bias", None))
        # What lies between the products is the model's own code, which needs its settings.
        shell = vars(self)["_shell"] = copy.copy(original)
        shell._parameters = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort()
        shell = self._shell
        rows = self._product(0, hidden_states[order // top_k_index.shape[-1]], experts)
        rows = self._product(
            1, (shell._apply_gate if shell.has_gate else shell.act_fn)(rows), experts
        )
        by_token = rows[order.argsort()].unflatten(0, top_k_index.shape)
        total: Tensor = (by_token * top_k_weights[..., None]).sum(-2)
        return total.to(hidden_states.dtype)

    def _product(self, number: int, rows: Tensor, experts: Tensor) -> Tensor:
        name = self.stacks[number]
        result: Tensor = getattr(self, name)(rows, experts)
        bias = getattr(self, f"{name}_bias")
        return result if bias is None else result + bias[experts]

    # A float model has a stack under its bare name, so that is where loaders look for a marker.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for name in self.stacks:
            state[prefix + name] = state[f"{prefix}{name}.weight"].clone()
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in (prefix + name for name in self.stacks):
            if (given := state_dict.pop(key, None)) is not None and given.ndim == 3:
                matrices = given.mT if self._shell.is_transposed else given
                state_dict[f"{key}.weight"] = matrices.flatten(0, 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)
