"""Summing bytes exactly at depths where int32 would wrap."""

from __future__ import annotations

import functools
from dataclasses import astuple
from typing import Any

from lowgemm.cpu.isa.base import Dot
from lowgemm.model.formats import I64

DEEPEST = 1 << 23  # sums along one operand, which zero points need, stay in int32


@functools.cache
def widened(dot: Dot) -> Dot:
    """The same instruction and tile, whose sums go into int64 before they can wrap."""
    members: dict[str, Any] = {
        "sums": I64,
        "max_steps": dot.exact_depth // dot.group,
        "exact_depth": DEEPEST,
        "zero": lambda _, f: dot.zero(f),
        "add_up": lambda _, *args: dot.add_up(*args),
        "finish": lambda _, acc: dot.finish(acc).to(I64),
        "rows_of": lambda _, acc: [sums.to(I64) for sums in dot.rows_of(acc)],
    }
    wide: Dot = type(f"Wide{type(dot).__name__}", (type(dot),), members)(*astuple(dot))
    return wide


def is_widened(dot: Dot) -> bool:
    return dot.exact_depth == DEEPEST
