"""The operators that stand for a layer in a recorded graph.

Each takes the layer as a tensor of its bytes, so that a saved graph carries its weights, and one
compiled graph serves every layer of the same size.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from lowgemm.api.linear import Linear
from lowgemm.torch.threads import context_for

# Layers that could not run from a graph's own bytes, by the fingerprint of those bytes.
_copies: dict[bytes, Linear] = {}
# Likewise the layers of modules, which spare a graph from making a layer on every call.
_alive: weakref.WeakValueDictionary[bytes, Linear] = weakref.WeakValueDictionary()


def memory_of(layer: Linear) -> Tensor:
    _alive[Linear.fingerprint(layer.as_bytes())] = layer
    return torch.from_numpy(layer.as_bytes())


def _layer_in(memory: Tensor, for_gpu: bool = False) -> Linear:
    """On a GPU, or on a CPU that packs weights another way, it is a copy that is made once."""
    data = memory.numpy(force=True)
    fingerprint = Linear.fingerprint(data)
    if (layer := _copies.get(fingerprint) or _alive.get(fingerprint)) is None:
        layer = Linear.from_bytes(data.copy() if for_gpu else data)
        if layer.as_bytes() is not data:
            _copies[fingerprint] = layer
            weakref.finalize(memory.untyped_storage(), _copies.pop, fingerprint, None)
    return layer


@torch.library.custom_op("lowgemm::linear", mutates_args=())
def linear(x: Tensor, memory: Tensor, out_features: int) -> Tensor:
    layer = _layer_in(memory, x.is_cuda)
    if layer.out_features != out_features:  # compiled code would read past the result
        raise ValueError(f"the graph expects {out_features} outputs, but its layer is {layer}")
    result: Tensor = layer.run(x.detach(), context_for(torch.get_num_threads()))
    return result


@linear.register_fake
def _(x: Tensor, memory: Tensor, out_features: int) -> Tensor:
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


linear.register_autograd(
    lambda ctx, gradient: (_no_gradient(gradient, ctx.in_features), None, None),
    setup_context=_remember_width,
)


def floats_of(layer: Linear, name: str, like: Tensor) -> Tensor:
    """A copy of its "bias", or its "weight" of shape (out, in), typed and placed as `like`."""
    array = layer.bias.copy() if name == "bias" else layer.dequantize()
    return torch.from_numpy(array).to(like).contiguous()


@torch.library.custom_op("lowgemm::floats", mutates_args=())
def floats(memory: Tensor, name: str, like: Tensor, shape: list[int]) -> Tensor:
    return floats_of(_layer_in(memory), name, like).view(shape)


@floats.register_fake
def _(memory: Tensor, name: str, like: Tensor, shape: list[int]) -> Tensor:
    return like.new_empty(shape)
