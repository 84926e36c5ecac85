"""Drop the steps whose results nothing needs."""

from lowgemm.graph.steps import Graph


def prune(graph: Graph) -> None:
    needed, kept = {x.buffer for x in graph.results}, []
    for step in reversed(graph.steps):
        if any(x.buffer in needed or x.buffer.input is not None for x in step.writes):
            needed.update(x.buffer for x in step.reads)
            kept.append(step)
    graph.steps = kept[::-1]
