"""`compile`: quantizing a model, and making its usual calls run as native graphs."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowgemm.torch import generating
from lowgemm.torch.choosing import as_list
from lowgemm.torch.convert import Options, converted
from lowgemm.torch.module import QuantizedLayer
from lowgemm.torch.stored import is_declared
from lowgemm.torch.wrapper import Wrapper

_MOST_GRAPHS = 32  # for one module: Dynamo makes one for each pattern of sizes that are 1


def compile(
    model: nn.Module,
    *,
    bits: int = 8,
    group: int | None = None,
    skip: Iterable[str | nn.Module] | str = (),
    embeddings: bool | None = None,
) -> nn.Module:
    """Quantize the model in place, make its calls run as native graphs, and return it.

    That covers `model(...)`, and for Hugging Face's models `generate` and `encode`. The first call
    of each kind traces the model, which takes seconds; other sizes of batch and length then need no
    more. In evaluation mode, results have no gradient. The arguments are as for `quantize`.
    A Hugging Face model that is already quantized keeps its layers as they are.
    """
    # torch's fused transformer operators take float weights, which a graph would remake each time.
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    fused = [x.out_proj for x in modules if isinstance(x, nn.MultiheadAttention)]
    options = Options(bits, group, [*as_list(skip), *fused], embeddings, for_this_cpu=True)
    if not (any(map(is_declared, modules)) and any(isinstance(x, QuantizedLayer) for x in modules)):
        model = converted(model, options)
    for layer in (x for x in modules if isinstance(x, nn.TransformerEncoderLayer)):
        layer.activation_relu_or_gelu = 0  # which turns its fused operator off
    for module in _entry_points(model):
        if not isinstance(module.forward, Compiled):
            module.forward = Compiled(module, {"attention_bits": 8})
            if hasattr(module, "generate") and hasattr(module, "generation_config"):
                generating.speed_up(module)
    return model


def is_compiled(model: nn.Module) -> bool:
    return any(isinstance(x.forward, Compiled) or hasattr(x, "_orig_mod") for x in model.modules())


def _entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that are called from outside: a container may only tokenize and pool."""
    if hasattr(model, "encode") and hasattr(model, "tokenizer"):
        inner = [x for x in model.modules() if hasattr(x, "main_input_name")]
        model = inner[0] if inner else model
    if hasattr(model, "get_base_model"):  # PEFT's wrapper, whose `generate` goes straight to that
        model = model.get_base_model()  # type: ignore[operator]
    yield model
    has_two_parts = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_two_parts and hasattr(model, "get_encoder"):
        yield model.get_encoder()  # type: ignore[operator]


class Compiled(Wrapper):
    _next_hook = 0  # torch numbers all hooks, so while this is the next, none has been added
    _guards_hooks = False

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        super().__init__(module, "forward")
        self._options = options

    @functools.cached_property
    def _traced(self) -> Callable[..., Any]:
        from lowgemm.torch.backend.partition import backend

        # Dynamo keeps graphs by code object, and limits their number. So each module gets its own.
        call = types.FunctionType(_call.__code__.replace(), globals())
        traced = torch.compile(  # type: ignore[call-overload]
            call, backend=backend, options=self._options or None, recompile_limit=_MOST_GRAPHS
        )
        self._next_hook = RemovableHandle.next_id
        if self._guards_hooks:
            traced = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)(traced)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            marked = {name: _any_size(x) for name, x in kwargs.items()}
            return traced(self.__wrapped__, tuple(map(_any_size, args)), marked)

        return enter  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._get_tracing_state():
            return self.__wrapped__(*args, **kwargs)
        if torch.is_grad_enabled():
            if self._module.training:
                return self.__wrapped__(*args, **kwargs)
            with torch.no_grad():
                return self(*args, **kwargs)
        if self._next_hook != RemovableHandle.next_id and not self._guards_hooks:
            self._notice_hooks()
        return self._traced(args, kwargs)

    def _notice_hooks(self) -> None:
        """Dynamo overlooks a module's first hook, unless it is told to look on every call.

        That takes time, so it is told only once a hook has come after tracing.
        """
        first, self._next_hook = self._next_hook, RemovableHandle.next_id
        inner = (x for x in self._module.modules() if x is not self._module)
        numbers = (number for x in inner for number in (*x._forward_pre_hooks, *x._forward_hooks))
        if "_traced" in vars(self) and any(number >= first for number in numbers):
            self._guards_hooks = True
            vars(self).pop("_traced", None)


def _call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _any_size(x: Any) -> Any:
    """An alias whose batch may vary, and its length too, unless it is an image."""
    if type(x) is not Tensor or x.numel() < 2:
        return x
    alias, axes = x.detach(), 1 if x.ndim > 3 else x.ndim - 1
    torch._dynamo.maybe_mark_dynamic(alias, tuple(range(axes if x.is_floating_point() else x.ndim)))
    return alias
