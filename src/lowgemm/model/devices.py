"""Telling GPU arrays from others, without importing the libraries that make them."""

import sys
from typing import Any


def is_cupy(array: Any) -> bool:
    return "cupy" in sys.modules and type(array).__module__.partition(".")[0] == "cupy"


def on_gpu(array: Any) -> bool:
    return getattr(array, "is_cuda", False) is True or is_cupy(array)


def to_host(array: Any) -> Any:
    """For what is read once, when a stage or a layer is made; never for an operand."""
    if is_cupy(array):
        return array.get()
    return array.cpu() if on_gpu(array) else array
