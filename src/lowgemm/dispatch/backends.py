"""Which backend has a call's arrays."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from lowgemm.cpu.backend import CPU
from lowgemm.model import devices, forking
from lowgemm.model.backend import Backend


@functools.cache
@forking.locked
def gpu() -> Any:
    """It needs torch and Triton, so it is imported at its first use."""
    return importlib.import_module("lowgemm.cuda.backend").GPU


def of(*arrays: Any) -> Backend:
    return gpu() if any(map(devices.on_gpu, arrays)) else CPU
