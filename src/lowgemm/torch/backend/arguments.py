"""Reading the arguments that many operators have."""

from __future__ import annotations

from typing import Any

from lowgemm.graph.views import View
from lowgemm.torch.backend.translator import require


def need_floats(*views: View | None) -> None:
    require(all(x.format.is_float for x in views if x), "is not implemented for integers")


def axes_of(x: View, dim: Any) -> list[int]:
    require(x.ndim, "is not implemented for a scalar")
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % x.ndim for axis in given)


def pair_of(given: Any, first: int | None = None) -> tuple[int, int]:
    """`first` is for the rows of an image that has only columns."""
    values = [given] if isinstance(given, int) else list(given)
    require(all(isinstance(x, int) for x in values), "has steps that change from call to call")
    return values[0] if first is None else first, values[-1]
