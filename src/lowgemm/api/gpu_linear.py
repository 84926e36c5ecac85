"""An 8-bit `Linear` on the GPU: one kernel quantizes the rows, and `matmul`'s does the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowgemm.api import gpu

# isort: split
import torch

from lowgemm.api.call import Call
from lowgemm.api.run import Context
from lowgemm.cuda import interop, launch, rows, tilings
from lowgemm.model.problem import StageKind
from lowgemm.model.stages import Dequantize
from lowgemm.model.weights import HADAMARD, SAFE_TERM, Weights

_BLOCK = 1024
_RESULTS = {
    dtype: Dequantize(1, dtype=dtype)  # type: ignore[arg-type]
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
}
_CONTEXT = Context({})


class DeviceLayer:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        if weights.group:
            raise ValueError(
                f"on a GPU, Linear has 8 bits and no groups; "
                f"this one has {weights.bits} and groups of {weights.group}"
            )
        self.depth, self.rotated = weights.codes.shape[1], weights.rotated
        codes = np.pad(weights.codes, ((0, 0), (0, -self.depth % tilings.ALIGNMENT)))
        # With both sides padded to the alignment, the product never needs a first pass.
        self.b = torch.from_numpy(codes).to(device).T
        self.balance, self.mean, self.scale, self.bias = (
            torch.from_numpy(x).to(device)
            for x in (weights.balance, weights.mean, weights.scale, weights.bias)
        )
        self.centred = torch.from_numpy(weights.centred).to(self.scale)
        # The greatest input for which neither the rotated row, its product nor x @ mean overflows.
        balance = abs(weights.balance).max(initial=1).item()
        mean = abs(weights.mean).sum(dtype=np.float64, initial=1).item()
        self.safe_size = min(weights.safe_row_scale() / (HADAMARD * balance), SAFE_TERM / mean)

    def __call__(self, given: Any, biased: bool, activation: str | None) -> Any:
        with interop.callers_stream(given):
            x = interop.as_tensor(given)
            if x.dtype not in _RESULTS:
                raise TypeError(f"on a GPU, x must be float32, float16 or bfloat16, got {x.dtype}")
            matrix = x.reshape(x.shape[:-1].numel(), self.depth)
            count, width = len(matrix), len(self.b)
            a = x.new_empty((count, width), dtype=torch.int8)
            scales, shifts, units = x.new_empty((3, count, 1), dtype=torch.float32)
            if count:
                source = (matrix, *matrix.stride(), self.depth, self.balance, self.mean)
                launch.start(
                    rows.quantize_rows,
                    (count,),
                    *source,
                    self.safe_size,
                    a,
                    width,
                    scales,
                    shifts,
                    units,
                    self.rotated,
                    _BLOCK,
                )
            arrays = {
                "a": a,
                "b": self.b,
                "scale": self.scale,
                "row_scale": scales,
                "shift": shifts,
                "centred": self.centred,
                "unit": units,
            }
            arrays |= {"offset": self.bias} if biased else {}
            # The stage stands in for the checks, and gives the result its type. `a` is padded with
            # whatever was in memory, which the zeros in `b` cancel.
            call = Call(a, self.b, output=_RESULTS[x.dtype], overflow="wrap")
            result = gpu.run(
                call, arrays, StageKind("dequantize", call.output.dtype, activation, ()), _CONTEXT
            )
            return interop.like(given, result.view(*x.shape[:-1], self.b.shape[1]))
