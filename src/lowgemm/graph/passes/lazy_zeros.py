"""Leave it to the system to fill a result with zeros. A cache then grows as it is used."""

from lowgemm.graph.steps import Graph, Map
from lowgemm.graph.views import Buffer


def lazy_zeros(graph: Graph) -> None:
    untouched, kept = {x.buffer for x in graph.results}, []
    for step in graph.steps:
        buffers: set[Buffer] = {x.buffer for x in step.writes}
        value = step.stores[0].args[0] if isinstance(step, Map) and step.only_store else None
        if (
            value
            and value.name == "constant"
            and value.option in ("0", "0.0")
            and buffers <= untouched
        ):
            graph.zeroed |= buffers
        else:
            kept.append(step)
        untouched -= buffers
    graph.steps = kept
