"""A layer on the GPU: one kernel quantizes its rows, and the rest is an ordinary product."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lowgemm.cuda import tilings
from lowgemm.cuda.launches import Buffer, Launch, Pointer
from lowgemm.cuda.rows import quantize_rows
from lowgemm.model.call import Call
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import F32, I8, Array
from lowgemm.model.geometry import Shaped, Slot
from lowgemm.model.stages import Stage
from lowgemm.model.weights import HADAMARD, SAFE_TERM

_ROW_TERMS = ("row_scale", "shift", "unit")
_BLOCK = 1024
# In place of "restore". An extreme row is measured in a unit of its own, and so needs no float64.
_RESTORING = (
    Operation("convert", option=F32),
    Operation("multiply", ("row_scale", "scale")),
    Operation("add", ("shift", "centred")),
    Operation("multiply", ("unit",)),
    Operation("add", ("bias",)),
)


def conditioning(stage: Stage) -> dict[str, Array]:
    given = stage.for_source
    balance, mean = given[:-1].reshape(2, -1)
    # The greatest input for which neither the rotated row, its product nor x @ mean overflows.
    gain, shift = abs(balance).max(initial=1).item(), abs(mean).sum(dtype=np.float64, initial=1)
    safe_size = min(given[-1].item() / (HADAMARD * gain), SAFE_TERM / shift)
    return {"balance": balance, "mean": mean, "safe_size": np.array([safe_size], np.float32)}


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def lower(
    call: Call, parameters: dict[str, Any], rows: Buffer
) -> tuple[Launch, Call, dict[Any, Pointer]]:
    """The launch that quantizes a layer's rows into `rows`, and the product that is then left.

    Last come the product's arrays that the launch makes, by their slots or names.
    """
    x, stage, (*batch, depth) = as_matrix(call.a), call.output, call.a.shape
    width = tilings.aligned(depth)
    codes = rows.part(len(x) * width, torch.int8)
    terms = {name: rows.part(len(x) * F32.itemsize, torch.float32) for name in _ROW_TERMS}
    launch = Launch(
        quantize_rows,
        (len(x),),
        x=Pointer(Slot.A, x.dtype),
        down=x.stride(0),
        across=x.stride(1),
        depth=depth,
        **{name: Pointer(name, torch.float32) for name in ("balance", "mean", "safe_size")},
        to=codes,
        to_stride=width,
        **terms,
        rotated=stage.source.rotated,
        BK=_BLOCK,
    )
    shaped: dict[str, Any] = dict.fromkeys(terms, Shaped((*batch, 1), F32.dtype))
    operations = [*_RESTORING, *stage.operations(False)[1:]]
    product = call._replace(
        a=Shaped(call.a.shape, I8.dtype, Shaped((*batch, width), I8.dtype).strides),
        output=Stage(operations, call.result, **shaped, **parameters),
    )
    return launch, product, {Slot.A: codes, **terms}
