"""The module that takes a convolution's place."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from lowgemm.api.conv_layer import Conv2d
from lowgemm.model.filter_weights import MAX_TAPS, FilterForm
from lowgemm.torch import operators
from lowgemm.torch.module import Pending, QuantizedLayer, autocast, needs_operator

_COPIED = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)
_LEAST_PRODUCTS = 32  # for each value in or out, which must be quantized or laid out anew


def pays(conv: nn.Conv1d | nn.Conv2d) -> bool:
    """The rule is the same on every CPU, so that a state dict fits everywhere."""
    values = conv.in_channels + conv.out_channels
    is_plain = conv.padding_mode == "zeros" and not conv.weight.is_cuda
    fits = math.prod(conv.weight.shape[1:]) <= MAX_TAPS and conv.out_channels >= 16 * conv.groups
    return is_plain and fits and conv.weight.numel() >= _LEAST_PRODUCTS * values


def layer_for(conv: Any, weight: Tensor, bias: Any, bits: int) -> Any:
    """With the steps of that module. One of one dimension takes images of one row."""
    bits = 7 if bits == 7 else 8
    rows = 2 - len(conv.stride)
    padding = conv.padding if isinstance(conv.padding, str) else (0,) * rows + tuple(conv.padding)
    stride, dilation = ((1,) * rows + tuple(x) for x in (conv.stride, conv.dilation))
    filters = (weight.unsqueeze(2) if rows else weight).permute(0, 2, 3, 1)
    steps = {"stride": stride, "dilation": dilation, "padding": padding, "groups": conv.groups}
    if weight.is_meta:
        form = FilterForm.checked(tuple(filters.shape), *steps.values(), bits, None)
        return Pending(conv.out_channels, conv.in_channels, bits, None, form=form)
    return Conv2d(filters, bias, **steps, bits=bits)


class QuantizedConv(QuantizedLayer):
    """Runs a `lowgemm.Conv2d` in place of an `nn.Conv1d` or `nn.Conv2d`, whose settings it shows.

    It is otherwise as `QuantizedLinear`, but it also loads a float layer's state, and quantizes it.
    """

    __module__ = "lowgemm.torch"
    layer: Conv2d
    layer_type, loads_floats = Conv2d, True
    kernel_size: tuple[int, ...]
    out_channels: int

    def __init__(self, conv: nn.Conv1d | nn.Conv2d, layer: Any) -> None:
        super().__init__(layer, conv.weight.dtype, conv.bias is not None)
        vars(self).update({name: getattr(conv, name) for name in _COPIED})

    def _hold(self, layer: Conv2d) -> None:
        super()._hold(layer)
        vars(self)["_numbers"] = tuple(layer.form.numbers())

    def shape_of(self, part: str) -> tuple[int, ...]:
        shape = (self.out_channels, self.layer.form.shape[3], *self.kernel_size)
        return shape if part == "weight" else shape[:1]

    def forward(self, x: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        if x.ndim not in (axes + 1, axes + 2):
            raise ValueError(
                f"x must have {axes + 1} or {axes + 2} axes, got shape {tuple(x.shape)}"
            )
        images = x if x.ndim == axes + 2 else x.unsqueeze(0)
        # The result is channels-last only if the input is, as with torch's own layer.
        in_planes = (
            axes == 1
            or images.is_contiguous()
            or not images.is_contiguous(memory_format=torch.channels_last)
        )
        images = images.unsqueeze(2) if axes == 1 else images
        result: Tensor
        if needs_operator(x):
            result = operators.conv2d(images, self._memory, self._numbers, in_planes, self.fuse)
        else:
            result = operators.convolved(self.layer, images, in_planes)
        result = result.squeeze(2) if axes == 1 else result
        return autocast(result if x.ndim == axes + 2 else result.squeeze(0))

    def _quantized(self, weight: Tensor) -> Any:
        return layer_for(self, weight, self.layer.bias, self.layer.bits)

    def _errors(self, weight: Tensor) -> Tensor:
        """Those of the weights alone, as an input's depend on its whole image."""
        ours = operators.floats_of(self.layer, "weight", weight.float()).flatten(1)
        return torch.linalg.vector_norm(ours - weight.flatten(1), dim=1)  # type: ignore[no-any-return]

    def _fits(self, layer: Conv2d) -> bool:
        return layer.form[:5] == self.layer.form[:5]
