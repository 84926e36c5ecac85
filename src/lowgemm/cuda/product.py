"""One kind of call on the GPU: its launches, and what each call has to allocate and hand them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from lowgemm.cuda import grids, interop, launches, layer, tilings, uploads
from lowgemm.cuda.launches import Buffer, Half, Pointer
from lowgemm.cuda.packed import PackedLines
from lowgemm.model.call import Call
from lowgemm.model.epilogue import STRIDED
from lowgemm.model.geometry import Geometry, Slot
from lowgemm.model.problem import Problem

ADDENDS = (Slot.A_ZERO, Slot.B_ZERO, Slot.BIAS)


class Product:
    """It is made from a checked call, and keeps none of that call's arrays."""

    def __init__(self, tiling: tilings.Tiling, call: Call, stage: uploads.Uploaded | None) -> None:
        self._shape, self._dtype = call.shape, getattr(torch, call.result.name)
        self._from_host = [slot for slot in ADDENDS if isinstance(call[slot], np.ndarray)]
        self._is_layer, self._rows = call.source != STRIDED, Buffer("rows")
        self._launches = []

        device, given = call.a.device, self._arrays(call)
        call = call._replace(**{slot.name.lower(): given[slot] for slot in ADDENDS})
        parameters = stage.parameters if stage else {}
        made: dict[Any, Pointer] = {}
        if self._is_layer:
            quantizing, call, made = layer.lower(call, parameters, self._rows)
            self._launches.append(quantizing)
            parameters = call.output.parameters
        # An upload has strides of its own.
        geometry = Geometry.of([*call.by_slot()[: Slot.PARAMETERS], *parameters.values()])
        problem = dataclasses.replace(Problem.of(call, geometry), device=interop.name_of(device))

        made[Slot.OUT] = Pointer(Slot.OUT, self._dtype)
        named = [(slot, given[slot]) for slot in range(Slot.PARAMETERS)] + [*parameters.items()]
        arrays = [made.get(name) or _stand_in(name, x) for name, x in named]
        a_aligned, b_aligned = (given[x].data_ptr() % tilings.ALIGNMENT == 0 for x in range(2))
        product = grids.Grids(
            tiling, problem, geometry, arrays, (a_aligned or self._is_layer, b_aligned)
        )
        self._launches += product.launches
        self._workspace = product.workspace

    def __call__(self, call: Call, stage: uploads.Uploaded | None, workspace: Any) -> Any:
        a, values = call.a, self._arrays(call)
        if call.out is None:
            values[Slot.OUT] = a.new_empty(self._shape, dtype=self._dtype)
        if stage:
            values.update(stage.values)
        if self._is_layer:
            values[self._rows.name] = a.new_empty(self._rows.nbytes, dtype=torch.int8)
        if nbytes := self._workspace.nbytes:
            own = workspace is None
            memory = a.new_empty(nbytes, dtype=torch.int8) if own else _aligned(workspace, nbytes)
            values[self._workspace.name] = memory
        launches.run(self._launches, values)
        return values[Slot.OUT]

    def _arrays(self, call: Call) -> dict[Hashable, Any]:
        arrays: dict[Hashable, Any] = dict(enumerate(call.arrays))
        for slot in self._from_host:
            arrays[slot] = uploads.addend(call[slot], call.a.device)
        if isinstance(call.b, PackedLines):
            arrays[Slot.B], arrays[grids.PACKED_SUMS.name] = call.b.lines, call.b.sums
        if self._is_layer:
            arrays[Slot.A] = layer.as_matrix(call.a)
        return arrays


def _stand_in(name: Hashable, value: Any) -> Any:
    """An addend that is one number stays, since its value tells kinds of call apart."""
    if isinstance(value, torch.Tensor):
        return Pointer(name, value.dtype)
    return Half(name, 0) if isinstance(value, np.generic) else value


def _aligned(workspace: torch.Tensor, nbytes: int) -> torch.Tensor:
    skip = -workspace.data_ptr() % Buffer.ALIGNMENT
    if len(workspace) < skip + nbytes:
        needed = nbytes + Buffer.ALIGNMENT
        raise ValueError(f"workspace has {len(workspace)} bytes, but this call needs {needed}")
    return workspace[skip : skip + nbytes]
