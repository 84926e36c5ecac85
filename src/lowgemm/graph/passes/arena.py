"""Give each of the graph's own buffers a place in one arena. Those that never meet share one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lowgemm.graph.steps import Product, Step
from lowgemm.graph.views import Buffer
from lowgemm.model.symbolic import Size, at_most, maximum


class Plan(NamedTuple):
    places: dict[Buffer, int]
    sizes: list[Size]  # of each place


def plan(
    stages: Sequence[Sequence[Step]],
    buffers: set[Buffer],
    nbytes: Callable[[Buffer], Size],
    likely: Callable[[Size], int],
) -> Plan:
    """The steps of a stage may run in any order. `likely` guesses a size."""
    last = {x: number for number, stage in enumerate(stages) for x in buffers_of(stage)}
    places: dict[Buffer, int] = {}
    members: list[list[Size]] = []
    free: list[int] = []  # the last to be freed is the likeliest to be in cache
    for number, stage in enumerate(stages):
        used = [x for x in buffers_of(stage) if x in buffers]
        for buffer in (x for x in used if x not in places):
            size = likely(nbytes(buffer))
            old = _overwritten(stage, buffer)
            if old in places and last[old] == number:
                places[buffer], last[old] = places[old], -1
            elif fitting := [
                i for i in free[::-1] if size / 4 <= likely(members[i][0]) <= size * 4
            ]:
                places[buffer] = min(fitting, key=lambda i: likely(members[i][0]) != size)
                free.remove(places[buffer])
            else:
                places[buffer] = len(members)
                members.append([])
            if not any(at_most(nbytes(buffer), x) for x in members[places[buffer]]):
                members[places[buffer]].append(nbytes(buffer))
        free += [places[x] for x in used if last[x] == number]
    return Plan(places, [functools.reduce(maximum, sizes) for sizes in members])


def buffers_of(steps: Iterable[Step]) -> list[Buffer]:
    return list(dict.fromkeys(x.buffer for step in steps for x in step.reads + step.writes))


def _overwritten(stage: Sequence[Step], buffer: Buffer) -> Buffer | None:
    """A residual that a product reads just where it writes. Its lines are then in cache."""
    step = stage[0]
    if len(stage) == 1 and isinstance(step, Product) and step.out.buffer is buffer:
        for x in step.operands:
            if (
                x._replace(buffer=buffer) == step.out
                and [y.buffer for y in step.reads].count(x.buffer) == 1
            ):
                return x.buffer
    return None
