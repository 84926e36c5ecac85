"""Finding activations that can move into the linear layer before them."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import fx, nn

from lowgemm import reference
from lowgemm.model.stages import ACTIVATIONS

_KNOWN_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_PROBE = torch.cat([torch.linspace(-8, 8, 161, dtype=torch.float64), torch.tensor([-1e4, 1e4])])


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def activation_of(module: nn.Module) -> str | None:
    """Which of ours a stateless module from PyTorch or Hugging Face computes, if any."""
    stateless = not module.state_dict() and not has_hooks(module)
    if (
        type(module).__module__ not in _KNOWN_MODULES
        or not stateless
        or "LU" not in type(module).__name__
    ):
        return None
    if isinstance(module, nn.GLU | nn.RReLU):  # one changes the shape, and the other is random
        return None
    values = module(_PROBE.clone())
    with np.errstate(over="ignore"):
        curves = {
            name: torch.from_numpy(reference.activate(name, _PROBE.numpy())) for name in ACTIVATIONS
        }
    return next(
        (name for name, curve in curves.items() if torch.allclose(values, curve, 1e-7, 1e-7)), None
    )


class _Children(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def fusable(parent: nn.Module, linears: set[str]) -> Iterator[tuple[str, str, str]]:
    """(linear, activation module, activation), by name, where each serves only the other.

    The proof is a symbolic trace of a `forward` that takes one tensor, and so has one path.
    """
    activations = {
        name: x
        for name, child in parent._modules.items()
        if child is not None and (x := activation_of(child))
    }
    if not activations or len(inspect.signature(parent.forward).parameters) != 1:
        return
    if type(parent).forward is nn.Sequential.forward:  # by place, as one ReLU may stand in several
        names = list(parent._modules)
        pairs = list(itertools.pairwise(names))
    else:
        pairs = _traced_pairs(parent)
    yield from ((x, y, activations[y]) for x, y in pairs if x in linears and y in activations)


def _traced_pairs(parent: nn.Module) -> list[tuple[str, str]]:
    attributes = set(vars(parent))
    try:
        nodes = list(_Children().trace(parent).nodes)
    except Exception:  # any failure only means that there is no proof
        return []
    finally:
        for constant in set(vars(parent)) - attributes:  # the tracer leaves these behind
            delattr(parent, constant)
    uses = Counter(
        str(node.target).split(".")[0] for node in nodes if node.op in ("call_module", "get_attr")
    )
    calls = [node for node in nodes if node.op == "call_module" and uses[node.target] == 1]
    return [(str(x.target), str(y.target)) for x in calls for y in calls if list(x.users) == [y]]
