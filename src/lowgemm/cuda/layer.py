"""A layer on the GPU: one kernel quantizes its rows, and the rest is an ordinary product."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lowgemm.cuda import grids, interop, rows, tilings, uploads
from lowgemm.model.call import Call
from lowgemm.model.epilogue import Operation
from lowgemm.model.formats import F32
from lowgemm.model.stages import Stage
from lowgemm.model.weights import HADAMARD, SAFE_TERM

_BLOCK = 1024
# In place of "restore". An extreme row is measured in a unit of its own, and so needs no float64.
_RESTORING = (
    Operation("convert", option=F32),
    Operation("multiply", ("row_scale", "scale")),
    Operation("add", ("shift", "centred")),
    Operation("multiply", ("unit",)),
    Operation("add", ("bias",)),
)


def _conditioning(stage: Stage, device: torch.device) -> dict[str, Any]:
    given = stage.for_source
    balance, mean = given[:-1].reshape(2, -1)
    # The greatest input for which neither the rotated row, its product nor x @ mean overflows.
    gain, shift = abs(balance).max(initial=1).item(), abs(mean).sum(dtype=np.float64, initial=1)
    safe_size = float(min(given[-1].item() / (HADAMARD * gain), SAFE_TERM / shift))
    vectors = {"balance": interop.upload(balance, device), "mean": interop.upload(mean, device)}
    return vectors | {"safe_size": safe_size}


def with_quantized_rows(call: Call) -> Call:
    x, stage, (*batch, depth) = call.a, call.output, call.a.shape
    matrix, width = x.reshape(x.shape[:-1].numel(), depth), tilings.aligned(depth)
    codes = x.new_empty((*batch, width), dtype=torch.int8)
    scales, shifts, units = x.new_empty((3, *batch, 1), dtype=torch.float32)
    if len(matrix):
        grids.start(
            rows.quantize_rows,
            (len(matrix),),
            matrix,
            *matrix.stride(),
            depth,
            **uploads.once(_conditioning, stage, x.device),
            to=codes,
            to_stride=width,
            scales=scales,
            shifts=shifts,
            units=units,
            rotated=stage.source.rotated,
            BK=_BLOCK,
        )
    arrays = {"row_scale": scales, "shift": shifts, "unit": units}
    arrays |= uploads.parameters(stage, x.device)
    finishing = Stage([*_RESTORING, *stage.operations(False)[1:]], call.result, **arrays)
    return call._replace(a=codes[..., :depth], output=finishing)
