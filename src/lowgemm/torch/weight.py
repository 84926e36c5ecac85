"""What a quantized layer shows to code that reads its `.weight`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:
    from lowgemm.torch.module import QuantizedLinear

aten = torch.ops.aten


class StandInWeight(Tensor):
    """It has the weight's shape and type, and no memory.

    Multiplying by it, as `nn.MultiheadAttention` does, runs the quantized kernel. Any other use
    gets a dequantized copy, made for the occasion.
    """

    module: QuantizedLinear
    transposed: bool

    def __new__(cls, module: QuantizedLinear, transposed: bool) -> StandInWeight:
        shape = (module.out_features, module.in_features)[:: -1 if transposed else 1]
        like = module._like
        self: StandInWeight = Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device
        )
        self.module, self.transposed = module, transposed
        return self

    def dense(self) -> Tensor:
        weight = self.module.dequantize()
        return weight.T if self.transposed else weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandInWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Defining this keeps PyTorch off its fused transformer path, which reads raw memory."""
        if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            args = (args[0].dense(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.t.default, aten.detach.default):
            return cls(args[0].module, args[0].transposed != (func is aten.t.default))
        if not kwargs and (product := _as_product(func, args)):
            x, weight, transposed, bias = product
            if isinstance(weight, cls) and weight.transposed == transposed and type(x) is Tensor:
                result = weight.module.run(x.detach(), bare=True)
                return result if bias is None else result.add_(bias)
        for argument, given in zip(func._schema.arguments, args, strict=False):
            if isinstance(given, cls) and argument.alias_info and argument.alias_info.is_write:
                raise RuntimeError("the weight of a quantized layer is read-only")
        dense_args, dense_kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*dense_args, **dense_kwargs)


def _as_product(func: Any, args: Any) -> tuple[Tensor, Tensor, bool, Tensor | None] | None:
    """The rows, the matrix, whether that must be (in, out), and the bias."""
    if func is aten.linear.default:
        return args[0], args[1], False, args[2] if len(args) > 2 else None
    if func is aten.addmm.default:
        return args[1], args[2], True, args[0]
    return (args[0], args[1], True, None) if func is aten.mm.default else None
