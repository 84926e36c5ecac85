"""Cutting Dynamo's graph into stretches. No node moves past another, so side effects keep order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

# Importing these registers their operators.
from lowgemm.torch.backend import moving, pointwise, products, reductions  # noqa: F401
from lowgemm.torch.backend.stretch import Stretch, observer
from lowgemm.torch.backend.translator import Translator, Unsupported, example, name_of

# These change a tensor's sizes in place, after which earlier examples are wrong.
_RESHAPING = frozenset(
    """
    t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ as_strided_ set_
    """.split()  # noqa: SIM905
)


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="lowgemm")`. It quantizes nothing.

    With `options={"attention_bits": 8}`, long attention runs in int8.
    """
    if unknown := (options or {}).keys() - {"attention_bits"}:
        raise ValueError(f"the lowgemm back end has no option {min(unknown)!r}")
    partition = _Partition(module, inputs, options or {})
    forward, fallbacks = fx.GraphModule(module, partition.graph).forward, partition.fallbacks

    def run(*args: Any) -> Any:
        if watcher := observer.get():
            for name, reason in fallbacks:
                watcher.left_to_torch(name, reason)
        return forward(*args)

    return run


class _Partition:
    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self.graph, self.fallbacks = fx.Graph(), list[tuple[str, str]]()
        self._copies: dict[fx.Node, Any] = {}
        placeholders = module.graph.find_nodes(op="placeholder")
        values = dict(zip(placeholders, inputs, strict=True))
        sizes = (x for x in placeholders if isinstance(example(x), torch.SymInt))
        self._symbols = {example(x).node.expr: x for x in sizes}
        reshaping = next((x for x in map(name_of, module.graph.nodes) if x in _RESHAPING), None)

        translator = Translator(self._symbols, values.__getitem__, options)
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._copy(node)
                continue
            try:
                if node.op == "output" or reshaping:
                    raise Unsupported(f"is in a graph that calls {reshaping}")
                translator.add(node)
            except Unsupported as reason:
                self._close(translator)
                self._copy(node)
                translator = Translator(self._symbols, values.__getitem__, options)
                if _computes(node):
                    self.fallbacks.append((name_of(node), str(reason)))

    def _copy(self, node: fx.Node) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _close(self, translator: Translator) -> None:
        """A stretch returns whole tensors. Torch makes again any views and sizes of those."""
        nodes, needed = translator.nodes, set[fx.Node]()
        for node in reversed(nodes):
            if node in needed or any(user not in nodes for user in node.users):
                needed.add(node)
                if node not in translator.computed:
                    inputs = node.all_input_nodes
                    needed.update(inputs[:1] if node in translator.in_place else inputs)
        results = [x for x in nodes if x in needed and x in translator.computed]
        if results or translator.changed:
            stretch = Stretch(translator, results, self._symbols)

            def native(*inputs: Any) -> Any:
                return stretch(*inputs)

            call = self.graph.call_function(native, tuple(self._copies[x] for x in stretch.inputs))
            self._copies |= {
                x: self.graph.call_function(operator.getitem, (call, i))
                for i, x in enumerate(results)
            }
        for node in (x for x in nodes if x in needed and x not in translator.computed):
            if node in translator.in_place:
                self._copies[node] = self._copies[node.all_input_nodes[0]]
            else:
                self._copy(node)


def _computes(node: fx.Node) -> bool:
    """As opposed to returning the results, setting a mode or unpacking a tuple."""
    if node.target is operator.getitem:
        return isinstance(example(node.all_input_nodes[0]), torch.Tensor)
    return node.op != "output" and (example(node) is not None or bool(node.all_input_nodes))
