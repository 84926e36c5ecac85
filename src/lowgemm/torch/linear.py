"""The module that takes a linear layer's place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowgemm.api.adapters import run as run_product
from lowgemm.api.conditioning import float_matrix
from lowgemm.api.linear import Linear
from lowgemm.model.call import Context
from lowgemm.model.formats import Array
from lowgemm.torch import operators
from lowgemm.torch.module import QuantizedLayer, autocast, needs_operator
from lowgemm.torch.threads import context_for

_PROBE_ROWS = 32  # an output's error is then measured to about an eighth of itself


@functools.lru_cache(maxsize=4)
def _probe(depth: int) -> Array:
    return np.random.default_rng(0).standard_normal((_PROBE_ROWS, depth), np.float32)


def probe_errors(weight: Tensor, run: Callable[[Array, Context], Array]) -> Tensor:
    """Each output's root mean square error. On one thread, as layers are made side by side."""
    probe, context = _probe(weight.shape[1]), context_for(1)
    exact = run_product(context, probe, float_matrix(weight).T, None, 0, 0, None, None)
    errors = run(probe, context) - exact
    return torch.from_numpy(
        np.sqrt(np.einsum("ij,ij->j", errors, errors, dtype="f8") / _PROBE_ROWS)
    )


class HoldsLinear(QuantizedLayer):
    layer: Linear
    layer_type = Linear

    def shape_of(self, part: str) -> tuple[int, ...]:
        return (self.layer.out_features, self.layer.in_features)[: 2 if part == "weight" else 1]

    def _quantized(self, weight: Tensor) -> Linear:
        old = self.layer
        return Linear(weight, old.bias, bits=old.bits, group=old.group, activation=old.activation)


class QuantizedLinear(HoldsLinear, nn.Linear):  # type: ignore[misc, override]
    """Runs a `lowgemm.Linear`. It has no parameters; its state dict is the layer's.

    `weight` and `bias` can be read, or replaced whole; a new weight is quantized as the old was.
    It counts as an `nn.Linear`, so that libraries of adapters wrap it.
    """

    __module__ = "lowgemm.torch"

    def __init__(
        self,
        layer: Any,
        *,
        dtype: torch.dtype = torch.float32,
        has_bias: bool = True,
        transposed: bool = False,
    ) -> None:
        """`transposed` is for Hugging Face's `Conv1D`, whose weight has the shape (in, out)."""
        super().__init__(layer, dtype, has_bias)
        self.transposed = transposed

    def _hold(self, layer: Linear) -> None:
        super()._hold(layer)
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def shape_of(self, part: str) -> tuple[int, ...]:
        """From plain attributes, so that Dynamo need not trace into the layer."""
        return (self.out_features, self.in_features)[: 2 if part == "weight" else 1]

    def forward(self, x: Tensor) -> Tensor:
        if needs_operator(x):
            result = operators.linear(x, self._memory, self.out_features, self.fuse)
        else:
            result = self.layer.run(x, context_for(torch.get_num_threads()))
        return autocast(result)

    def _errors(self, weight: Tensor) -> Tensor:
        return probe_errors(weight, functools.partial(self.layer.run, bare=True))
