"""Keep images channels-last from one convolution to the next.

A convolution writes that layout. Each step that reads it, and writes an array with its channels on
the second axis, gets that array laid out alike, if all its views can follow.
"""

from __future__ import annotations

from lowgemm.graph.passes.uses import Uses
from lowgemm.graph.steps import Graph, Map, Product, Step
from lowgemm.graph.tracing import trace
from lowgemm.graph.views import Buffer, View


def channels_last(graph: Graph) -> None:
    uses, images = Uses(graph), set[Buffer]()
    for step in uses.steps:
        if isinstance(step, Product) and (step.windows or step.out.ndim == 4):
            images.add(step.out.buffer)
        elif isinstance(step, Map):
            for out in step.writes:
                if out.buffer not in uses.results | images and _follows(step, out, images):
                    images.update(_lay_out(uses, out.buffer))
    uses.finish()


def _follows(step: Map, out: View, images: set[Buffer]) -> bool:
    whole = out.buffer.whole
    if not whole or whole.ndim not in (3, 4) or whole.shape[1] == 1:
        return False
    channels = [
        i for i, (size, stride) in enumerate(out.axes) if size != 1 and stride == whole.strides[1]
    ]
    return any(
        x.buffer in images and x.is_contiguous(i)
        for x in step.reads
        for i in channels
        if i < len(step.shape)
    )


def _lay_out(uses: Uses, buffer: Buffer) -> list[Buffer]:
    """Returns the new buffer, if there is one."""
    assert buffer.whole
    old, rest = buffer.whole, range(2, buffer.whole.ndim)
    stored = View.new(old.format, old.permute(0, *rest, 1).shape)
    new = stored.permute(0, -1, *(i - 1 for i in rest))
    steps = {
        i: step for i in uses.readers[buffer] | uses.writers[buffer] if (step := uses.steps[i])
    }
    views = {}
    for step in steps.values():
        for view in (x for x in step.reads + step.writes if x.buffer is buffer):
            traced = trace(view, old, [new])
            if not isinstance(traced, list) or not _can_take(step, view, traced[0]):
                return []
            views[view] = traced[0]
    for number, step in steps.items():
        uses.put(number, step.changed(lambda x: views.get(x, x)))
    return [new.buffer]


def _can_take(step: Step, old: View, new: View) -> bool:
    return isinstance(step, Map) or new.is_contiguous() or not old.is_contiguous()
