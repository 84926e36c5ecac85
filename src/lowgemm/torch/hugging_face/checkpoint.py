"""What the readers of other tools' files give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lowgemm.api.given_weights import ARRAYS, Groups
from lowgemm.model.formats import Array


class Source(NamedTuple):
    """A quantized weight that is yet to be read."""

    read: Callable[[], Groups]
    size: int
    experts: int = 1


class Checkpoint(NamedTuple):
    model_class: Any
    config: Any
    floats: dict[str, Tensor]
    quantized: dict[str, Source]


def stacked(parts: Sequence[Groups], experts: int = 1) -> Groups:
    """Each below the last. If each has that many experts, then that is within each expert."""
    first = parts[0]
    if len({(x.bits, x.size, x.zero is None) for x in parts}) > 1:
        raise ValueError("the experts of one layer are quantized in different ways")

    def joined(name: str) -> Array | None:
        if len(parts) == 1 or (own := getattr(first, name)) is None:
            return getattr(first, name)  # type: ignore[no-any-return]
        arrays = [getattr(x, name).reshape(experts, -1, own.shape[1]) for x in parts]
        return np.concatenate(arrays, 1).reshape(-1, own.shape[1])

    return first._replace(**{x: joined(x) for x in ARRAYS})  # type: ignore[arg-type]
