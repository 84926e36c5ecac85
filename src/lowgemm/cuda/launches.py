"""Kernel launches that are worked out once, and then repeated on other arrays of the same kind.

Triton takes longer to find a kernel from its arguments than a small product takes to run. So the
arguments are built once, with stand-ins for all that changes, and later calls go straight to the
compiled kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

# What the stand-ins stand for in the present call, by name: tensors and the bits of numbers.
values: ContextVar[dict[Hashable, Any]] = ContextVar("values")


@dataclasses.dataclass(frozen=True)
class Pointer:
    """Stands for a tensor, or for part of a buffer of bytes. Triton takes it as a tensor."""

    name: Hashable
    dtype: torch.dtype
    offset: int = 0

    def data_ptr(self) -> int:
        return values.get()[self.name].data_ptr() + self.offset  # type: ignore[no-any-return]

    def tensor(self) -> Any:
        whole = values.get()[self.name]
        return (whole[self.offset :] if self.offset else whole).view(self.dtype)


@dataclasses.dataclass(frozen=True)
class Half:
    """Stands for 32 of a number's bits, from `start` on.

    Triton compiles anew for an integer that is 1, a multiple of 16 or under 2**31. So the bits
    travel in the middle of one that is always odd and large.
    """

    name: Hashable
    start: int

    def __index__(self) -> int:
        return 1 << 40 | (values.get()[self.name] >> self.start & 0xFFFFFFFF) << 1 | 1  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Stands for the bulk copy engine's view of a matrix."""

    first: Pointer
    shape: list[int]
    strides: list[int]
    block: list[int]

    def at(self, base: Any) -> TensorDescriptor:
        return TensorDescriptor(base, self.shape, self.strides, self.block)


def _resolved(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_resolved, argument))
    if isinstance(argument, Descriptor):
        return argument.at(argument.first.tensor())
    if isinstance(argument, Pointer):
        return argument.tensor()
    return int(argument) if isinstance(argument, Half) else argument


class Launch:
    """Each call must find the same strides, types and alignments in `values` as the first did."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], **given: Any) -> None:
        """It is given the kernel's arguments and Triton's options."""
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.arguments = {name: given.pop(name) for name in kernel.arg_names}
        # A fused multiply-add would change the last bit of a stage's result.
        self._options = given | {"enable_fp_fusion": False}
        self._repeat: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._repeat:
            self._repeat()
        elif all(self.grid):
            given = self.arguments.values()
            compiled = self.kernel[self.grid](*map(_resolved, given), **self._options)
            if compiled:  # Triton's interpreter compiles nothing
                standing = (x.at(x.first) if isinstance(x, Descriptor) else x for x in given)
                self._repeat = functools.partial(compiled[self.grid], *standing)


def run(launches: Iterable[Launch], present: dict[Hashable, Any]) -> None:
    token = values.set(present)
    try:
        for launch in launches:
            launch()
    finally:
        values.reset(token)


class Buffer:
    """Lays out the parts of a temporary buffer of bytes."""

    ALIGNMENT = 128

    def __init__(self, name: str) -> None:
        self.name, self.nbytes = name, 0

    def part(self, nbytes: int, dtype: torch.dtype) -> Pointer:
        pointer = Pointer(self.name, dtype, self.nbytes)
        self.nbytes += nbytes + -nbytes % self.ALIGNMENT
        return pointer
