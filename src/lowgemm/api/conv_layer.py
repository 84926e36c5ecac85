"""`Conv2d`: floats in and out, integers inside."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from lowgemm.api import filter_rounding
from lowgemm.api.checks import layer_floats
from lowgemm.api.layer import Layer, checked_finish
from lowgemm.api.matmul import CONTEXT
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.binding import tensors
from lowgemm.cpu.filter_memory import FilterMemory
from lowgemm.graph.recipes import layers
from lowgemm.graph.runner import Inputs, Runner
from lowgemm.graph.steps import Graph
from lowgemm.graph.views import Buffer, View
from lowgemm.model import formats
from lowgemm.model.arguments import as_array, width
from lowgemm.model.call import Context
from lowgemm.model.filter_weights import FilterForm, FilterWeights
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import U8, Array, Format
from lowgemm.model.quantized import float32_range
from lowgemm.model.symbolic import symbol
from lowgemm.model.windows import Convolution

_TO_PLANES, _FROM_PLANES = (0, 3, 1, 2), (0, 2, 3, 1)


class Conv2d(Layer):
    """`activation(conv2d(x, weight) + bias)`, with each filter and each image quantized.

    An image's result depends on that image alone. A NaN or an infinity makes all of it NaN.
    A layer is immutable.

    Args:
        weight: Of shape (filters, KH, KW, C / groups).
        stride, padding, dilation, groups: As in `conv2d`.
        bits: 8, or 7, which is faster on some CPUs. Filters of a kind that is known to suffer get
            12, which the layer's `bits` then shows.
        activation: As in `Linear`.
    """

    __module__ = "lowgemm"
    form: FilterForm
    shape: tuple[int, ...]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    padding: Any
    groups: int
    _memory_type, _weights_type = FilterMemory, FilterWeights
    _memory: FilterMemory

    @standard_floats()
    def __init__(
        self,
        weight: npt.ArrayLike,
        bias: npt.ArrayLike | None = None,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bits: int = 8,
        activation: str | None = None,
    ) -> None:
        filters = float32_range("weight", weight)
        form = FilterForm.checked(
            filters.shape, stride, dilation, padding, groups, width(bits, (8, 7)), activation
        )
        offsets = checked_finish(len(filters), bias, activation)["bias"]
        self._hold(FilterMemory.of(filter_rounding.from_floats(filters, form, offsets)))

    def _hold(self, memory: FilterMemory) -> None:
        super()._hold(memory)
        self._set(form=memory.form, **memory.form._asdict())

    def __call__(self, x: npt.ArrayLike) -> Any:
        """`x` is (N, H, W, C). The result's type is as for `Linear`."""
        return self.run(x, CONTEXT)

    def run(self, x: Any, context: Context, in_planes: bool = False) -> Any:
        """A call on the threads of a context. `in_planes` stores the result channel by channel."""
        image = layer_floats(CPU.admitted(as_array("x", x)))
        sizes = _sizes(image.shape, self.form)
        from_planes = (
            not image.flags.c_contiguous and image.transpose(_TO_PLANES).flags.c_contiguous
        )
        if image.size:
            runner = _runner(self._memory.form, formats.of(image), from_planes, in_planes)
            made = runner.run(
                [image if from_planes else np.ascontiguousarray(image), self._memory.data], context
            )
            assert made
            [result] = made
        else:  # with no pixels, there may still be padding
            blank = np.zeros((1, *sizes.reach, image.shape[3]), image.dtype)
            result = np.tile(self.run(blank, context)[:, :1, :1], (*sizes.pixels, 1))
        if not hasattr(x, "is_cpu"):
            return result
        return tensors.converter(formats.of(result))(result).to(x.dtype)

    @property
    def bias(self) -> Array:
        """A copy."""
        memory = self._memory
        return np.ndarray(self.shape[0], np.float32, memory.data, memory.places.bias).copy()

    def with_finish(self, bias: npt.ArrayLike | None, activation: str | None) -> Conv2d:
        """A layer with the same quantized weight, and this bias and activation."""
        old = self._memory.weights()
        offsets = checked_finish(self.shape[0], bias, activation)["bias"]
        new = dataclasses.replace(old, form=old.form._replace(activation=activation), bias=offsets)
        return self.of(new)

    def __repr__(self) -> str:
        shown = ", ".join(
            f"{name}={x!r}" for name, x in self._memory.form._asdict().items() if x is not None
        )
        return f"Conv2d({shown})"


@functools.lru_cache(maxsize=1024)
def _sizes(image: tuple[int, ...], form: FilterForm) -> Convolution:
    return Convolution.of(image, form.shape, form.stride, form.padding, form.dilation, form.groups)


@functools.lru_cache(maxsize=1024)
def _runner(form: FilterForm, format: Format, from_planes: bool, in_planes: bool) -> Runner:
    """It serves every layer of that form."""

    def build(inputs: Inputs) -> Graph:
        graph = Graph(2)
        shape = (*(symbol("shape", 0, axis) for axis in range(3)), form.shape[3] * form.groups)
        x = _image(format, shape, from_planes)._replace(buffer=Buffer(input=0))
        out = _image(
            format, (*Convolution.trusting(shape, *form[:5]).pixels, form.shape[0]), in_planes
        )
        layers.conv2d(graph, out, x, View.of_input(1, U8, 0), FilterMemory(inputs[1]))
        graph.results.append(out)
        return graph

    return Runner(build)


def _image(format: Format, shape: Any, in_planes: bool) -> View:
    if in_planes:
        return View.new(format, [shape[axis] for axis in _TO_PLANES]).permute(*_FROM_PLANES)
    return View.new(format, shape)
