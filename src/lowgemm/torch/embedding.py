"""The module that takes an embedding's place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lowgemm.torch import operators
from lowgemm.torch.linear import HoldsLinear
from lowgemm.torch.module import needs_operator

_COPIED = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")


class QuantizedEmbedding(HoldsLinear, nn.Embedding):  # type: ignore[override]
    """Looks up rows of a `lowgemm.Linear`'s weight, so a tied head can hold the same layer.

    It is otherwise as `QuantizedLinear`, but it also loads a float layer's state, and quantizes it.
    """

    __module__ = "lowgemm.torch"
    is_tied = loads_floats = True
    adds_bias = False

    def __init__(self, layer: Any, like: nn.Embedding) -> None:
        super().__init__(layer, like.weight.dtype, has_bias=False)
        vars(self).update({name: getattr(like, name) for name in _COPIED})
        self.num_embeddings, self.embedding_dim = layer.out_features, layer.in_features

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor
        if needs_operator(input):
            result = operators.embedding(input, self._memory, self._like, self.embedding_dim)
        else:
            result = operators.looked_up(self.layer, input, self._like)
        return result

    def _set_weight(self, value: Tensor) -> None:
        if isinstance(value, Tensor) and value.shape[1:] == (self.embedding_dim,):
            if len(value) != self.num_embeddings:
                raise ValueError(
                    "a quantized embedding cannot be resized, as all its rows would be rounded "
                    "again; resize it before quantizing, or quantize with embeddings=False"
                )
        super()._set_weight(value)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim},{super().extra_repr().partition(',')[2]}"
        )

    def _errors(self, weight: Tensor) -> Tensor:
        """Those of the weights alone."""
        blocks = zip(torch.arange(len(weight)).split(1024), weight.split(1024), strict=True)
        like = torch.empty(0)
        return torch.cat(
            [(operators.looked_up(self.layer, i, like) - x).norm(dim=1) for i, x in blocks]
        )
