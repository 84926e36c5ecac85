"""A run of Dynamo's nodes, as one native call."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from lowgemm.api.adapters import tensors
from lowgemm.graph.program import Program
from lowgemm.graph.runner import Inputs, Runner
from lowgemm.graph.steps import Graph
from lowgemm.model import formats
from lowgemm.model.call import Context
from lowgemm.model.formats import Array
from lowgemm.torch.backend.translator import Translator, Unsupported, example, name_of
from lowgemm.torch.threads import context_for

_MOST_REFUSALS = 3  # after which no more programs are made for a stretch


class Observer(Protocol):
    def watch(self, program: Program) -> Callable[[int], None]: ...

    def left_to_torch(self, name: str, reason: str) -> None: ...


observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


class Stretch:
    """It takes the values of `inputs`, and returns those of `results`."""

    def __init__(
        self, first: Translator, results: list[fx.Node], symbols: Mapping[Any, fx.Node]
    ) -> None:
        self._graph: Graph | None = first.finish(results)
        self._nodes, self._symbols, self._options = first.nodes, symbols, first.options
        self._native_inputs, self.results, self._changed = len(first.inputs), results, first.changed
        outside = (x for node in first.nodes for x in node.all_input_nodes)
        self.inputs = list(
            dict.fromkeys([*first.inputs, *(x for x in outside if x not in first.nodes)])
        )
        self._converters = [tensors.converter(formats.of(example(x))) for x in results]
        self._runner, self._refusals = Runner(self._build, is_guarded=True, shows_progress=True), 0

    def _build(self, inputs: Inputs) -> Graph:
        """The graph is made again for layers of another kind, or images of another width."""
        graph, self._graph = self._graph, None
        if graph:
            return graph
        values = dict(zip(self.inputs, inputs, strict=False))
        translator = Translator(self._symbols, lambda x: torch.as_tensor(values[x]), self._options)
        for node in self.inputs[: self._native_inputs]:
            translator.inputs[node] = len(translator.inputs)
        for node in self._nodes:
            translator.add(node)
        return translator.finish(self.results)

    def __call__(self, *given: Any) -> Sequence[Any]:
        inputs, context = given[: self._native_inputs], context_for(torch.get_num_threads())
        made = None if observer.get() else self._runner.repeat(inputs, context)
        if made is None and (made := self._run_slowly(inputs, context)) is None:
            return self._run_in_torch(given)
        if self._changed:
            torch.autograd.graph.increment_version([given[i] for i in self._changed])
        return [convert(x) for convert, x in zip(self._converters, made, strict=True)]

    def _run_slowly(self, inputs: Inputs, context: Context) -> tuple[Array, ...] | None:
        if self._refusals >= _MOST_REFUSALS:
            return None
        try:
            watcher = observer.get()
            made = self._runner.run(inputs, context, watcher.watch if watcher else None)
        except Unsupported:
            made = None
        self._refusals += made is None
        return made

    def _run_in_torch(self, given: Sequence[Any]) -> list[Any]:
        """It also raises the errors that torch would."""
        values, watcher = dict(zip(self.inputs, given, strict=True)), observer.get()
        for node in self._nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if isinstance(node.target, str):
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
            if watcher and isinstance(values[node], torch.Tensor):
                watcher.left_to_torch(
                    name_of(node), "is in a stretch whose inputs were not as traced"
                )
        return [values[x] for x in self.results]
