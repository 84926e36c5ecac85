"""The operators that stand for a layer in a recorded graph.

Each takes the layer as a tensor of its bytes, so that a saved graph carries its weights, and one
compiled graph serves every layer of the same size.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowgemm.api.adapters import tensors
from lowgemm.api.conv_layer import Conv2d
from lowgemm.api.experts import Experts
from lowgemm.api.layer import Layer
from lowgemm.api.linear import Linear
from lowgemm.model import formats
from lowgemm.model.filter_weights import FilterForm
from lowgemm.model.windows import Convolution
from lowgemm.torch.threads import context_for

# Layers that could not run from a graph's own bytes, by the fingerprint of those bytes.
_copies: dict[bytes, Any] = {}
# Likewise the layers of modules, which spare a graph from making a layer on every call.
_alive: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
# The float weights of convolutions that were moved to a GPU, where we have no kernel for them.
_on_gpus: weakref.WeakKeyDictionary[Conv2d, dict[Any, Any]] = weakref.WeakKeyDictionary()


def memory_of(layer: Layer) -> Tensor:
    _alive[layer.fingerprint(layer.as_bytes())] = layer
    return torch.from_numpy(layer.as_bytes())


def shape_of(layer: Linear | Conv2d) -> tuple[int, ...]:
    return layer.shape if isinstance(layer, Conv2d) else (layer.out_features, layer.in_features)


def _layer_in(kind: Any, memory: Tensor, for_gpu: bool = False) -> Any:
    """On a GPU, or on a CPU that packs weights another way, it is a copy that is made once."""
    data = memory.numpy(force=True)
    fingerprint = kind.fingerprint(data)
    if (layer := _copies.get(fingerprint) or _alive.get(fingerprint)) is None:
        layer = kind.from_bytes(data.copy() if for_gpu else data)
        if layer.as_bytes() is not data:
            _copies[fingerprint] = layer
            weakref.finalize(memory.untyped_storage(), _copies.pop, fingerprint, None)
    return layer


@torch.library.custom_op("lowgemm::linear", mutates_args=())
def linear(x: Tensor, memory: Tensor, out_features: int, fuse: bool = True) -> Tensor:
    layer = _layer_in(Linear, memory, x.is_cuda)
    if layer.out_features != out_features:  # compiled code would read past the result
        raise ValueError(f"the graph expects {out_features} outputs, but its layer is {layer}")
    result: Tensor = layer.run(x.detach(), context_for(torch.get_num_threads()))
    return result


@linear.register_fake
def _(x: Tensor, memory: Tensor, out_features: int, fuse: bool = True) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def looked_up(layer: Linear, ids: Tensor, like: Tensor) -> Tensor:
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"an embedding takes int64 or int32 indices, got {ids.dtype}")
    numbers, places = np.unique(ids.numpy(force=True).ravel(), return_inverse=True)
    if numbers.size and not 0 <= numbers[0] <= numbers[-1] < layer.out_features:
        raise IndexError(f"an index is out of range for an embedding of {layer.out_features} rows")
    rows = layer.rows(numbers)[places].reshape(*ids.shape, layer.in_features)
    return torch.from_numpy(np.ascontiguousarray(rows)).to(like)


@torch.library.custom_op("lowgemm::embedding", mutates_args=())
def embedding(ids: Tensor, memory: Tensor, like: Tensor, width: int) -> Tensor:
    return looked_up(_layer_in(Linear, memory), ids, like).view(*ids.shape, width)


@embedding.register_fake
def _(ids: Tensor, memory: Tensor, like: Tensor, width: int) -> Tensor:
    return like.new_empty((*ids.shape, width))


def routed(layer: Experts, x: Tensor, experts: Tensor) -> Tensor:
    if not x.is_cpu:
        raise ValueError(f"x is on {x.device}, but quantized experts run only on the CPU")
    result = layer.run(x.detach(), experts, context_for(torch.get_num_threads()))
    return tensors.converter(formats.of(result))(result).to(x.dtype)  # type: ignore[no-any-return]


@torch.library.custom_op("lowgemm::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, memory: Tensor, experts: Tensor, out_features: int) -> Tensor:
    return routed(_layer_in(Experts, memory), x, experts).view(len(x), out_features)


@grouped_linear.register_fake
def _(x: Tensor, memory: Tensor, experts: Tensor, out_features: int) -> Tensor:
    return x.new_empty((x.shape[0], out_features))


def convolved(layer: Conv2d, x: Tensor, in_planes: bool) -> Tensor:
    """In torch's order of axes."""
    if x.is_cpu:
        images = x.detach().permute(0, 2, 3, 1)
        result: Tensor = layer.run(images, context_for(torch.get_num_threads()), in_planes)
        return result.permute(0, 3, 1, 2)
    held = _on_gpus.setdefault(layer, {})
    if (key := (x.device, x.dtype)) not in held:
        held[key] = [floats_of(layer, name, x) for name in ("weight", "bias")]
    rows, columns = _sizes(x, layer.form).padding
    padded = torch.nn.functional.pad(x, (*columns, *rows))
    weight, bias = held[key]
    result = torch.conv2d(padded, weight, bias, layer.stride, 0, layer.dilation, layer.groups)
    return result.contiguous(memory_format=_memory_format(in_planes))


def _sizes(x: Tensor, form: FilterForm) -> Convolution:
    return Convolution.trusting((x.shape[0], *x.shape[2:], x.shape[1]), *form[:5])


def _memory_format(in_planes: bool) -> torch.memory_format:
    return torch.contiguous_format if in_planes else torch.channels_last


@torch.library.custom_op("lowgemm::conv2d", mutates_args=())
def conv2d(x: Tensor, memory: Tensor, form: list[int], in_planes: bool, fuse: bool) -> Tensor:
    layer = _layer_in(Conv2d, memory, x.is_cuda)
    if layer.form.numbers() != list(form):
        raise ValueError(f"the graph expects a layer of form {form}, but has {layer}")
    return convolved(layer, x, in_planes)


@conv2d.register_fake
def _(x: Tensor, memory: Tensor, form: list[int], in_planes: bool, fuse: bool) -> Tensor:
    known = FilterForm.from_numbers(list(form))
    torch._check(x.shape[1] == known.shape[3] * known.groups)
    # "same" comes with a stride of 1, and torch's symbols lack some of our arithmetic.
    pixels = x.shape[2:] if known.padding == "same" else _sizes(x, known).pixels[1:]
    shape = (x.shape[0], known.shape[0], *pixels)
    return torch.empty(
        shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(in_planes)
    )


@torch.library.custom_op("lowgemm::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int]) -> Tensor:
    """An operator of its own, so that a backward pass compiles, and fails only when run."""
    raise RuntimeError(
        "a layer quantized by lowgemm is for inference and has no backward pass; "
        "train the float model, or keep the layer in it with skip="
    )


@_no_gradient.register_fake
def _(gradient: Tensor, shape: list[int]) -> Tensor:
    return gradient.new_empty(shape)


def _remember_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _no_gradient(gradient, ctx.shape), *[None] * (len(ctx.needs_input_grad) - 1)


for _operator in (linear, grouped_linear, conv2d):
    _operator.register_autograd(_backward, setup_context=_remember_shape)


def floats_of(layer: Linear | Conv2d, name: str, like: Tensor) -> Tensor:
    """A copy of its "bias", or of its "weight" in torch's axes, typed and placed as `like`."""
    values = torch.from_numpy(layer.bias.copy() if name == "bias" else layer.dequantize())
    return (values.permute(0, 3, 1, 2) if values.ndim == 4 else values).to(like).contiguous()


@torch.library.custom_op("lowgemm::floats", mutates_args=())
def floats(memory: Tensor, name: str, like: Tensor, shape: list[int], is_conv: bool) -> Tensor:
    return floats_of(_layer_in(Conv2d if is_conv else Linear, memory), name, like).view(shape)


@floats.register_fake
def _(memory: Tensor, name: str, like: Tensor, shape: list[int], is_conv: bool) -> Tensor:
    return like.new_empty(shape)
