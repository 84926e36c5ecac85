"""The module that takes a linear layer's place."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from lowgemm.api.linear import Linear
from lowgemm.torch import operators
from lowgemm.torch.module import QuantizedLayer
from lowgemm.torch.threads import context_for

_PROBE_ROWS = 32  # an output's error is then measured to about an eighth of itself


class QuantizedLinear(QuantizedLayer):
    """Runs a `lowgemm.Linear`. It has no parameters; its state dict is the layer's.

    `weight` and `bias` can be read, or replaced whole; a new weight is quantized as the old was.
    """

    __module__ = "lowgemm.torch"
    layer: Linear

    def __init__(
        self,
        layer: Linear,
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
        return (self.out_features, self.in_features)[: 2 if part == "weight" else 1]

    def _run(self, x: Tensor, as_operator: bool) -> Tensor:
        result: Tensor
        if as_operator:
            result = operators.linear(x, self._memory, self.out_features, self.fuse)
        else:
            result = self.layer.run(x, context_for(torch.get_num_threads()))
        return result

    def _quantized(self, weight: Tensor) -> Linear:
        old = self.layer
        return Linear(weight, old.bias, bits=old.bits, group=old.group, activation=old.activation)

    def _errors(self, weight: Tensor) -> Tensor:
        rows = np.random.default_rng(0).standard_normal((_PROBE_ROWS, self.in_features), np.float32)
        probe = torch.from_numpy(rows)
        actual: Tensor = self.layer.run(probe, context_for(torch.get_num_threads()), bare=True)
        return (actual - probe @ weight.T).double().square().mean(0).sqrt()
