"""Replacing a model's layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lowgemm.api.conditioning import check_bits
from lowgemm.api.linear import Linear, gains_from_small_sums
from lowgemm.torch import choosing, conv, experts, stored
from lowgemm.torch.choosing import Skip, Unit, is_transposed
from lowgemm.torch.embedding import QuantizedEmbedding
from lowgemm.torch.linear import QuantizedLinear
from lowgemm.torch.module import Pending, QuantizedLayer
from lowgemm.torch.releasing import give_back_memory, leave_mapped_files
from lowgemm.torch.workers import Workers


class Options(NamedTuple):
    bits: int
    group: int | None
    skip: Skip
    embeddings: bool | None
    fuse: bool = True
    for_this_cpu: bool = False  # as in `Linear.sharing_input`. It spares the output head

    def units(self, model: nn.Module) -> list[Unit]:
        """Conditioning layers as one costs too much accuracy under 7 bits."""
        is_small = check_bits(self.bits, self.group) < 7
        embeddings = is_small if self.embeddings is None else self.embeddings
        return choosing.units(model, self.skip, embeddings, self.fuse and not is_small)


def quantize(
    model: nn.Module,
    *,
    bits: int = 8,
    group: int | None = None,
    skip: Iterable[str | nn.Module] | str = (),
    embeddings: bool | None = None,
    fuse: bool = True,
) -> nn.Module:
    """Replace the model's linear layers, experts and convolutions in place, and return it.

    A convolution is left in float where that is as fast, as a depthwise one is. A model on the meta
    device gets empty layers, for `load_state_dict(state, assign=True)` to fill.

    If anything fails, the model is left as it was. A model that is itself one such layer cannot be
    changed in place, so its replacement is returned.

    Args:
        bits: 8; 7, which is faster for many rows; or 6, 5 or 4, which are smaller and lossy. The
            output head and embeddings stay at 8, and with 4 to 6 so do convolutions.
        group: As for `lowgemm.Linear`.
        skip: Modules to leave alone, with all inside them: themselves, their names, the ends of
            their names, or glob patterns.
        embeddings: Whether to quantize the table of tokens too, which a tied head then shares. By
            default, with 4 to 6 bits.
        fuse: Whether a compiled graph may fuse a layer with its neighbours. Eager models are
            never rewritten.
    """
    return converted(model, Options(bits, group, skip, embeddings, bool(fuse)))


def converted(model: nn.Module, options: Options) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    model = _with_new_layers(model, options)
    for part in model.modules():
        if hasattr(part, "save_pretrained") and hasattr(part, "_tied_weights_keys"):
            if any(isinstance(x, QuantizedLayer) for x in part.modules()):
                stored.declare(part, {"bits": options.bits, "group": options.group})
                leave_mapped_files(part)
    give_back_memory()
    return model


def _with_new_layers(model: nn.Module, options: Options) -> nn.Module:
    """Nothing refers to the float layers when it returns."""
    units = sorted(options.units(model), key=size_of, reverse=True)  # so that threads end together
    with Workers("quantizing", sum(map(size_of, units))) as workers:
        for unit in units:
            workers.start(Conversion(unit, options), size_of(unit))
        return replaced(model, {path: x for new in workers.results() for path, x in new.items()})


def size_of(unit: Unit) -> int:
    weights = {getattr(x, name) for x in unit.modules for name in choosing.weights_of(x)}
    return sum(x.numel() for x in weights)


def replaced(model: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    for path, replacement in replacements.items():
        if not path:
            return replacement
        parent_path, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent_path), name, replacement)
    return model


def module_for(original: Any, layers: list[Any]) -> nn.Module:
    """What takes its place, with a layer for each of its `weights_of`."""
    new: nn.Module
    weight = getattr(original, choosing.weights_of(original)[0])
    if experts.stacks_of(original):
        new = experts.QuantizedExperts(original, layers)
    elif isinstance(original, nn.Embedding):
        new = QuantizedEmbedding(layers[0], original)
    elif weight.ndim > 2:
        new = conv.QuantizedConv(original, layers[0])
    else:
        has_bias, transposed = original.bias is not None, is_transposed(original)
        new = QuantizedLinear(
            layers[0], dtype=weight.dtype, has_bias=has_bias, transposed=transposed
        )
    return (new if weight.is_meta else new.to(weight.device)).train(original.training)


def empty_like(module: nn.Module) -> nn.Module:
    """What takes its place, with layers that are yet to be loaded."""
    weights = [_matrix(module, name).to("meta") for name in choosing.weights_of(module)]
    return module_for(module, [_pending(module, x, 8, None) for x in weights])


def _pending(module: nn.Module, weight: Tensor, bits: int, group: int | None) -> Any:
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return conv.layer_for(module, weight, None, bits)
    return Pending(weight.shape[-2], weight.shape[-1], bits, group, math.prod(weight.shape[:-2]))


def _matrix(module: Any, name: str) -> Tensor:
    """With its outputs first."""
    if name != "weight":
        return experts.matrices_of(module, name)
    weight: Tensor = module.weight.detach()
    return weight.T if is_transposed(module) else weight


class Conversion:
    """A call makes a unit's new modules, by path. It holds the weights, so the model need not."""

    def __init__(self, unit: Unit, options: Options) -> None:
        self._unit, self._options = unit, options
        if unit.is_end:
            sizes = (8, None) if options.bits < 8 else options[:2]
            self._options = Options(*sizes, (), None, options.fuse)
        self._weights = [
            [_matrix(x, name) for name in choosing.weights_of(x)] for x in unit.modules
        ]

    def __call__(self) -> dict[str, nn.Module]:
        (modules, paths, _), weights, self._weights = self._unit, self._weights, []
        try:
            layers = self._layers(weights)
        except (ValueError, TypeError) as error:
            where = " or ".join(repr(x[0]) for x in paths)
            raise type(error)(f"in layer {where}, {error}") from error
        new = [module_for(*x) for x in zip(modules, layers, strict=True)]
        holders = [x for each in new for x in each.modules() if isinstance(x, QuantizedLayer)]
        measured: dict[int, QuantizedLayer] = {}
        # A head measures a shared layer much faster than an embedding does.
        pairs = zip(holders, (x for own in weights for x in own), strict=True)
        for holder, weight in sorted(pairs, key=lambda x: isinstance(x[0], nn.Embedding)):
            holder.fuse, holder.is_tied = self._options.fuse, self._has_embedding
            if (first := measured.setdefault(id(holder.layer), holder)) is not holder:
                holder.error, holder.worst_error = first.error, first.worst_error
            elif not weight.is_meta:
                holder.measure(
                    weight.flatten(0, 1) if isinstance(holder, experts.QuantizedStack) else weight
                )
        return {path: x for x, own in zip(new, paths, strict=True) for path in own}

    @functools.cached_property
    def _has_embedding(self) -> bool:
        return any(isinstance(x, nn.Embedding) for x in self._unit.modules)

    def _layers(self, weights: list[list[Tensor]]) -> list[list[Any]]:
        modules, first = self._unit.modules, weights[0][0]
        bits, group = self._options.bits, self._options.group
        for_this_cpu = self._options.for_this_cpu
        if first.is_cuda and (bits, group) != (8, None):
            raise ValueError(
                f"on a GPU, layers have 8 bits and no groups; got {bits=} and {group=}"
            )
        if first.is_meta:
            pairs = zip(modules, weights, strict=True)
            return [[_pending(module, x, bits, group) for x in own] for module, own in pairs]
        if experts.stacks_of(modules[0]):
            small_sums = for_this_cpu and gains_from_small_sums(bits, group)
            return [[experts.layer_for(x, bits, group, small_sums) for x in weights[0]]]
        biases = [getattr(x, "bias", None) for x in modules]
        if first.ndim > 2:
            return [[conv.layer_for(modules[0], first, biases[0], bits)]]
        if self._has_embedding:  # which takes no notice of a head's bias
            shared = Linear(first, next((x for x in biases if x is not None), None), group=group)
            return [
                [shared if isinstance(x, nn.Embedding) else shared.with_finish(bias, None)]
                for x, bias in zip(modules, biases, strict=True)
            ]
        layers = Linear.sharing_input(
            [x for [x] in weights], biases, bits=bits, group=group, for_this_cpu=for_this_cpu
        )
        return [[x] for x in layers]
