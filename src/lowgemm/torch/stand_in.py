"""What a quantized layer shows to code that reads its `.weight` or `.bias`.

The layer holds neither as a float tensor, so a write to a plain copy would be lost. These tensors,
and all views of them, have no memory of their own and refuse writes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lowgemm.api.linear import Linear
from lowgemm.torch.operators import floats_of
from lowgemm.torch.threads import context_for

aten = torch.ops.aten

_READ_ONLY = (
    "the weight and bias of a quantized layer are read-only in place; "
    "assign a whole new one, as in layer.weight = tensor"
)
# These read or write a tensor's memory without going through an operator.
_READERS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__format__, Tensor.__reduce_ex__)
_WRITERS = (Tensor.apply_, Tensor.map_, Tensor.map2_)


class ReadOnly(Tensor):
    """Operators see `dense()` in its place."""

    _viewed: Tensor

    @staticmethod
    def around(values: Tensor) -> ReadOnly:
        self: ReadOnly = Tensor._make_wrapper_subclass(
            ReadOnly, values.shape, values.stride(), dtype=values.dtype, device=values.device
        )
        self._viewed = values
        return self

    def dense(self) -> Tensor:
        return self._viewed

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._assign(values)

    def _assign(self, values: Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a quantized layer's weight and bias have no memory; share a .clone()")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Defining this keeps PyTorch off its fused transformer path, which reads raw memory."""
        if func in _WRITERS:
            if isinstance(args[0], ReadOnly):
                raise RuntimeError(_READ_ONLY)
            args = tree_map_only(ReadOnly, torch.clone, args)
        if func in _READERS:
            result = func(args[0].dense(), *args[1:], **kwargs or {})
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := _without_floats(func, args, kwargs)) is not None:
            return result
        for place, parameter in enumerate(func._schema.arguments):
            given = args[place] if place < len(args) else kwargs.get(parameter.name)
            written = parameter.alias_info and parameter.alias_info.is_write
            if written and any(isinstance(x, ReadOnly) for x in tree_leaves(given)):
                raise RuntimeError(_READ_ONLY)

        copies: list[Tensor] = []

        def unwrap(x: ReadOnly) -> Tensor:
            copies.append(x.dense())
            return copies[-1]

        def wrap_views(x: Tensor) -> Tensor:
            is_view = any(torch._C._is_alias_of(x, copy) for copy in copies)  # type: ignore[attr-defined]
            return ReadOnly.around(x) if is_view else x

        args, kwargs = tree_map_only(ReadOnly, unwrap, (args, kwargs))
        return tree_map_only(Tensor, wrap_views, func(*args, **kwargs))


class StandIn(ReadOnly):
    """A quantized layer's whole "weight" or "bias", as it was when it was read.

    Multiplying by the weight, as `nn.MultiheadAttention` does, runs the quantized kernel. Any other
    use gets a dequantized copy, made for the occasion.
    """

    _is_param = True  # so that `get_parameter` finds it, as transformers' `tie_weights` needs

    def __new__(cls, module: Any, part: str, transposed: bool) -> StandIn:
        shape, like = module.shape_of(part), module._like
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        order = -1 if transposed else 1
        self: StandIn = Tensor._make_wrapper_subclass(
            cls, shape[::order], strides[::order], dtype=like.dtype, device=like.device
        )
        return self

    def __init__(self, module: Any, part: str, transposed: bool) -> None:
        self.module, self.part, self.transposed = module, part, transposed
        self.layer, self.like = module.layer, module._like

    def dense(self) -> Tensor:
        values = floats_of(self.layer, self.part, self.like).view(self.module.shape_of(self.part))
        return values.t() if self.transposed else values

    def _assign(self, values: Tensor) -> None:
        if self.part == "weight" and self.transposed != self.module.transposed:
            raise RuntimeError(_READ_ONLY)
        setattr(self.module, self.part, values)
        self.layer = self.module.layer


def _without_floats(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result of an operator that needs no dequantized weight, or else None."""
    if func in (aten.t.default, aten.detach.default) and isinstance(given := args[0], StandIn):
        view = StandIn(given.module, given.part, given.transposed != (func is aten.t.default))
        view.layer = given.layer
        return view
    if func is aten.linear.default:
        x, weight, transposed, bias = args[0], args[1], False, args[2] if len(args) > 2 else None
    elif func is aten.addmm.default:
        x, weight, transposed, bias = args[1], args[2], True, args[0]
    elif func is aten.mm.default:
        x, weight, transposed, bias = args[0], args[1], True, None
    else:
        return None
    is_weight = (
        isinstance(weight, StandIn) and weight.part == "weight" and isinstance(weight.layer, Linear)
    )
    plain_rows = type(x) in (Tensor, torch.nn.Parameter)
    if kwargs or not (is_weight and weight.transposed == transposed and plain_rows):
        return None
    result: Tensor = weight.layer.run(x.detach(), context_for(torch.get_num_threads()), bare=True)
    if bias is not None:
        result.add_(bias.dense() if isinstance(bias, ReadOnly) else bias)
    return result
