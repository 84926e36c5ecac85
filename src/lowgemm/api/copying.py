"""Copying images from channels-first to channels-last, where NumPy is many times slower."""

from __future__ import annotations

import functools

import numpy as np

from lowgemm.graph.expressions import read
from lowgemm.graph.runner import Inputs, Runner
from lowgemm.graph.steps import Graph
from lowgemm.graph.views import Buffer, View
from lowgemm.model.call import Context
from lowgemm.model.formats import Array, integer
from lowgemm.model.symbolic import symbol


def channels_last(image: Array, context: Context) -> Array:
    """A contiguous copy, of shape (N, H, W, C)."""
    planes = image.transpose(0, 3, 1, 2)
    if not planes.flags.c_contiguous:
        return np.ascontiguousarray(image)
    made = _runner(image.itemsize).run([planes.view(f"u{image.itemsize}")], context)
    assert made
    return made[0].view(image.dtype)


@functools.cache
def _runner(itemsize: int) -> Runner:
    def build(_: Inputs) -> Graph:
        planes = View.new(integer(itemsize), [symbol("shape", 0, axis) for axis in range(4)])
        graph, image = Graph(1), planes._replace(buffer=Buffer(input=0)).permute(0, 2, 3, 1)
        graph.results.append(graph.compute(View.new(image.format, image.shape), read(image)))
        return graph

    return Runner(build)
