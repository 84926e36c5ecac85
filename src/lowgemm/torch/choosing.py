"""Which of a model's modules are quantized, which of them together, and why the rest are not."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from lowgemm.torch import conv, experts
from lowgemm.torch.module import QuantizedLayer

Skip = Iterable[str | nn.Module] | str | nn.Module

_HEAD_NAMES = ("lm_head", "head", "classifier", "score")
# Neighbours with such names usually take one input, except for the queries of a cross-attention.
# A wrong guess costs a little accuracy, and a graph merges only those that do.
_SHARING = (r"([qkv]|query|key|value)(_proj|_lin)?", r"(gate|up)_proj|wi_[01]|w[13]")
_CROSS_QUERY = r"(?i).*(cross|encoder_attn|encdec).*\.q\w*"


class Unit(NamedTuple):
    """Modules that are quantized at once: they share their input, or else their weight."""

    modules: list[Any]
    paths: list[list[str]]  # of each
    is_end: bool  # an output head, or an embedding with any heads that are tied to it


def is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def weights_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the parameters that lowgemm has a layer for."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding)
    if isinstance(module, QuantizedLayer):
        return ()
    if isinstance(module, kinds) or is_transposed(module):
        return ("weight",)
    return experts.stacks_of(module)


def obstacle(module: Any) -> str | None:
    """Why it cannot be replaced, in words that follow "in"."""
    if not weights_of(module):
        return "modules that multiply in their own way"
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return "layers with hooks"
    if type(module) in (nn.Conv1d, nn.Conv2d):
        return None if conv.pays(module) else "convolutions that would not gain"
    for kind in (nn.Linear, nn.Embedding):
        if isinstance(module, kind) and type(module).forward is kind.forward:
            return "embeddings with a max_norm" if getattr(module, "max_norm", None) else None
    if weights_of(module) != ("weight",):
        return "experts on a GPU" if module.down_proj.is_cuda else None
    return None if is_transposed(module) else "subclasses with their own forward"


def adapters_in(model: nn.Module) -> set[nn.Module]:
    """As PEFT declares them."""
    holders = (
        getattr(module, name, None)
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
    )
    return {x for holder in holders if isinstance(holder, nn.Module) for x in holder.modules()}


def units(model: nn.Module, skip: Skip, embeddings: bool, shares_inputs: bool) -> list[Unit]:
    places = list(model.named_modules(remove_duplicate=False))
    skipped = _skipped(places, as_list(skip)) | adapters_in(model)
    paths: dict[Any, list[str]] = {}
    for name, module in places:
        if not obstacle(module) and module not in skipped:
            paths.setdefault(module, []).append(name)
    tables, heads = _tables(model, paths) if embeddings else set(), _heads(model, paths)

    together: dict[Any, list[Any]] = {}
    for module, (path, *_) in paths.items():
        parent, _, name = path.removesuffix(".base_layer").rpartition(".")
        kind = next((x for x in _SHARING if re.fullmatch(x, name)), None)
        if id(getattr(module, "weight", None)) in tables:
            together.setdefault(id(module.weight), []).append(module)
        elif shares_inputs and kind and isinstance(module, nn.Linear):
            is_cross = re.fullmatch(_CROSS_QUERY, f"{parent}.{name}")
            key = module if is_cross else (parent, kind, module.in_features)
            together.setdefault(key, []).append(module)
        elif not isinstance(module, nn.Embedding):
            together[module] = [module]
    return [
        Unit(modules, [paths[x] for x in modules], isinstance(key, int) or modules[0] in heads)
        for key, modules in together.items()
    ]


def as_list(skip: Skip) -> list[str | nn.Module]:
    return [skip] if isinstance(skip, str | nn.Module) else list(skip)


def _skipped(places: list[tuple[str, nn.Module]], skip: list[str | nn.Module]) -> set[nn.Module]:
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


def _tables(model: nn.Module, paths: dict[Any, list[str]]) -> set[int]:
    """The ids of the embeddings' weights to quantize: of the tokens, if the model says which.

    Tables of positions are small, and often sliced whole. One that a float module keeps would
    only be held twice.
    """
    owners = [x for x in model.modules() if hasattr(x, "get_input_embeddings")]
    declared = {id(getattr(_input_embeddings(x), "weight", None)) for x in owners}
    own = {id(x.weight) for x in paths if isinstance(x, nn.Embedding)}
    kept = {id(p) for x in model.modules() if x not in paths for p in x.parameters(recurse=False)}
    return (own & declared if owners else own) - kept


def _input_embeddings(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except (NotImplementedError, AttributeError):  # as for a model of images
        return None


def _heads(model: nn.Module, paths: dict[Any, list[str]]) -> set[nn.Module]:
    """Layers that the model calls its output, that are named as one, or that share an embedding."""
    tied = {id(x.weight) for x in model.modules() if isinstance(x, nn.Embedding)}
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        x
        for x, (path, *_) in paths.items()
        if x is declared or id(getattr(x, "weight", None)) in tied or path in _HEAD_NAMES
    }
