"""Replacing a model's layers, and reporting what that did to each."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm

from lowgemm.api.conditioning import check_bits
from lowgemm.api.linear import Linear
from lowgemm.torch import conv
from lowgemm.torch.linear import QuantizedLinear
from lowgemm.torch.module import QuantizedLayer

_HEAD_NAMES = ("lm_head", "head", "classifier", "score")
# Neighbours with such names usually take one input, except for the queries of a cross-attention.
# A wrong guess costs a little accuracy, and a graph merges only those that do.
_SHARING = (r"([qkv]|query|key|value)(_proj|_lin)?", r"(gate|up)_proj|wi_[01]|w[13]")
_CROSS_QUERY = r"(?i).*(cross|encoder_attn|encdec).*\.q\w*"
_QUIET_SECONDS = 2  # before a progress bar appears


class LayerReport(NamedTuple):
    name: str
    shape: tuple[int, int]  # (out, in)
    bits: int
    activation: str | None  # that the layer itself applies
    error: float  # relative to the float layer without its bias, on standard normal rows
    nbytes: int
    worst_error: float  # of any one output, relative to that output


class Report(tuple[LayerReport, ...]):
    """A row for each quantized layer. It prints as a table."""

    def __str__(self) -> str:
        width = max((len(row.name) for row in self), default=0) + 2
        lines = [f"{'layer':{width}}{'out x in':>14}  bits   error  worst output  of float32"]
        for row in self:
            rows, depth = row.shape
            share = row.nbytes / max(4 * rows * depth, 1)
            figures = f"{row.bits:4}  {row.error:6.2%}  {row.worst_error:12.2%}  {share:10.1%}"
            lines.append(f"{row.name:{width}}{f'{rows} x {depth}':>14}  {figures}")
        return "\n".join(lines)


def report(model: nn.Module) -> Report:
    """The errors that `quantize` measured for each layer, and each one's size."""
    return Report(
        LayerReport(
            name,
            (x.shape_of("weight")[0], math.prod(x.shape_of("weight")[1:])),
            x.layer.bits,
            x.layer.activation,
            x.error,
            x.layer.nbytes,
            x.worst_error,
        )
        for name, x in model.named_modules()
        if isinstance(x, QuantizedLayer)
    )


def quantize(
    model: nn.Module,
    *,
    bits: int = 8,
    group: int | None = None,
    skip: Iterable[str | nn.Module] | str = (),
    fuse: bool = True,
) -> nn.Module:
    """Replace the model's linear layers and convolutions in place, and return it.

    A convolution is left in float where that is as fast, as a depthwise one is.

    If anything fails, the model is left as it was. A model that is itself one such layer cannot be
    changed in place, so its replacement is returned.

    Args:
        bits: 8; 7, which is faster for many rows; or 4, which is lossy. The output head stays
            at 8, and at 4 so do convolutions.
        group: As for `lowgemm.Linear`.
        skip: Modules to leave alone, with all inside them: themselves, their names, the ends of
            their names, or glob patterns.
        fuse: Whether a compiled graph may fuse a layer with its neighbours. Eager models are
            never rewritten.
    """
    return converted(model, bits, group, skip, fuse, for_this_cpu=False)


def converted(
    model: nn.Module,
    bits: int,
    group: int | None,
    skip: Iterable[str | nn.Module] | str,
    fuse: bool,
    for_this_cpu: bool,
) -> nn.Module:
    """`for_this_cpu` is as in `Linear.sharing_input`. It spares the output head."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_bits(bits, group)
    places = list(model.named_modules(remove_duplicate=False))
    skipped = _skipped(places, [skip] if isinstance(skip, str | nn.Module) else skip)
    names: dict[Any, list[str]] = {}  # the paths of each layer to convert
    for name, module in places:
        if _is_convertible(module) and module not in skipped:
            names.setdefault(module, []).append(name)

    replacements: dict[str, QuantizedLayer] = {}
    heads, total = _heads(model, names), sum(module.weight.numel() for module in names)
    with tqdm(
        total=total,
        unit=" weights",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=None,
    ) as bar:
        for modules in _together(names, fuse and bits != 4):
            options = (8, None) if bits < 8 and modules[0] in heads else (bits, group)
            try:
                new = _replacements(modules, *options, for_this_cpu and modules[0] not in heads)
            except (ValueError, TypeError) as error:
                where = " or ".join(repr(names[x][0]) for x in modules)
                raise type(error)(f"in layer {where}, {error}") from error
            for module, replacement in zip(modules, new, strict=True):
                replacement.fuse = bool(fuse)
                replacement.to(module.weight.device).train(module.training)
                replacements |= dict.fromkeys(names[module], replacement)
                bar.update(module.weight.numel())
    for path, replacement in replacements.items():
        if not path:
            return replacement
        parent_path, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent_path), name, replacement)
    return model


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _is_convertible(module: nn.Module) -> bool:
    """A subclass with its own `forward`, or a layer with hooks, does more than we could."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    if type(module) in (nn.Conv1d, nn.Conv2d):
        return conv.pays(module)  # type: ignore[arg-type]
    return _is_conv1d(module) or (
        isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
    )


def _together(names: dict[Any, list[str]], fuse: bool) -> list[list[Any]]:
    """The layers, in sets that are conditioned as one. That costs too much accuracy at 4 bits."""
    sets: dict[Any, list[Any]] = {}
    for module, (path, *_) in names.items():
        parent, _, name = path.rpartition(".")
        kind = next((x for x in _SHARING if re.fullmatch(x, name)), None)
        shares = (
            fuse and kind and isinstance(module, nn.Linear) and not re.fullmatch(_CROSS_QUERY, path)
        )
        sets.setdefault((parent, kind, module.in_features) if shares else module, []).append(module)
    return list(sets.values())


def _skipped(
    places: list[tuple[str, nn.Module]], skip: Iterable[str | nn.Module]
) -> set[nn.Module]:
    skipped: set[nn.Module] = set()
    for wanted in skip:
        patterns = (wanted, f"*.{wanted}") if isinstance(wanted, str) else ()
        found = [
            x
            for name, x in places
            if x is wanted or any(fnmatch.fnmatchcase(name, p) for p in patterns)
        ]
        if not found:
            raise ValueError(f"skip={wanted!r} matches no module of the model")
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


def _heads(model: nn.Module, names: dict[nn.Module, list[str]]) -> set[nn.Module]:
    """Layers that the model calls its output, that are named as one, or that share an embedding."""
    tied = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        x
        for x, paths in names.items()
        if x is declared or id(x.weight) in tied or paths[0] in _HEAD_NAMES
    }


@torch.no_grad()
def _replacements(
    modules: list[Any], bits: int, group: int | None, for_this_cpu: bool
) -> list[QuantizedLayer]:
    if any(x.weight.is_meta for x in modules):
        raise ValueError("the weight is on the meta device; load the model's weights first")
    if modules[0].weight.is_cuda and (bits, group) != (8, None):
        raise ValueError(f"on a GPU, layers have 8 bits and no groups; got {bits=} and {group=}")
    weights = [(x.weight.T if _is_conv1d(x) else x.weight).detach().float().cpu() for x in modules]
    replacements: list[QuantizedLayer]
    if weights[0].ndim > 2:
        replacements = [conv.QuantizedConv(modules[0], 7 if bits == 7 else 8)]
    else:
        layers = Linear.sharing_input(
            weights, [x.bias for x in modules], bits=bits, group=group, for_this_cpu=for_this_cpu
        )
        replacements = [
            QuantizedLinear(
                layer, dtype=x.weight.dtype, has_bias=x.bias is not None, transposed=_is_conv1d(x)
            )
            for layer, x in zip(layers, modules, strict=True)
        ]
    for replacement, weight in zip(replacements, weights, strict=True):
        replacement.measure(weight)
    return replacements
