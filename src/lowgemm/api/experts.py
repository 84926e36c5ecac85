"""`Experts`: the linear layers of a mixture of experts, which run as one grouped product."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from lowgemm.api.checks import layer_input
from lowgemm.api.layer import Layer
from lowgemm.cpu.backend import CPU
from lowgemm.cpu.layer_memory import Header, Memory
from lowgemm.graph.recipes import layers
from lowgemm.graph.runner import Inputs, Runner
from lowgemm.graph.steps import BLOCK_START, Graph
from lowgemm.graph.views import View, dense
from lowgemm.model import formats
from lowgemm.model.arguments import as_array
from lowgemm.model.call import Context
from lowgemm.model.formats import I64, U8, Array, Format
from lowgemm.model.symbolic import symbol
from lowgemm.model.weights import Weights

_MOST_ROWS = 192  # of one task, so that a popular expert is shared between threads


class Experts(Layer):
    """Holds `Weights` with a part for each expert. They are conditioned as one."""

    count: int
    in_features: int
    out_features: int  # of each
    group: int | None
    _memory_type, _weights_type = Memory, Weights
    _memory: Memory

    def _hold(self, memory: Memory) -> None:
        super()._hold(memory)
        form = memory.form
        self._set(count=form.parts, in_features=form.depth, out_features=form.rows // form.parts)
        self._set(group=form.group or None)

    def run(self, x: Any, experts: Any, context: Context) -> Array:
        """Each row times its own expert. An expert's weights are read once for each run of rows."""
        rows = np.ascontiguousarray(layer_input(CPU.admitted(as_array("x", x)), self.in_features))
        numbers = np.ascontiguousarray(as_array("experts", experts), np.int64)
        if rows.ndim != 2 or numbers.shape != rows.shape[:1]:
            raise ValueError(
                f"x of shape {rows.shape} needs an expert for each row, got {numbers.shape}"
            )
        if not rows.size or not self.out_features:
            return np.zeros((len(rows), self.out_features), rows.dtype)
        is_cut = np.ones(len(rows) + 1, bool)
        is_cut[1:-1] = numbers[1:] != numbers[:-1]
        is_cut[::_MOST_ROWS] = True
        if numbers.view(np.uint64).max() >= self.count:
            raise IndexError(f"an expert's number is out of range: there are {self.count}")
        runner = _runner(Header.from_buffer_copy(self._memory.header).kind, formats.of(rows))
        made = runner.run([rows, self._memory.data, numbers, np.flatnonzero(is_cut)], context)
        assert made
        return made[0]

    def __repr__(self) -> str:
        sizes = f"{self.count} x {self.in_features} -> {self.out_features}"
        return f"Experts({sizes}, bits={self.bits}{f', group={self.group}' * bool(self.group)})"


@functools.lru_cache(maxsize=64)
def _runner(kind: int, format: Format) -> Runner:
    def build(inputs: Inputs) -> Graph:
        memory, x, data = Memory(inputs[1]), View.of_input(0, format, 2), View.of_input(1, U8, 0)
        shape = x.shape[0], memory.form.depth
        x = x._replace(shape=shape, strides=dense(shape, format.itemsize))
        out = View.new(format, (x.shape[0], memory.form.rows // memory.form.parts))
        graph = Graph(len(inputs), results=[out], cuts=View.of_input(3, I64, 1))
        expert = symbol("word", symbol("address", 2), BLOCK_START * I64.itemsize)
        layers.linear(graph, out, x, data, memory, fuses=False, part=expert)
        graph.steps = [replace(step, chain=1) for step in graph.steps]
        return graph

    return Runner(build)
