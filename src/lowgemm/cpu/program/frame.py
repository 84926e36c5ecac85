"""A program's memory and instructions.

A frame is an array of int64 registers, copied for each call. It starts with a `Frame`, so an
instruction sets a field of the job as it sets any register. Then come the `Input`s, the `Result`s,
and constants and temporaries.
"""

from __future__ import annotations

import enum
from ctypes import Structure, c_int32, c_int64, c_void_p
from typing import Annotated

from lowgemm.cpu.abi import INNER, Image, Job
from lowgemm.cpu.codegen import Ref


class Op(enum.IntEnum):
    """`to`, `x` and `y` are the numbers of registers, unless it says otherwise."""

    ADD = 0
    MULTIPLY = 1
    QUOTIENT = 2  # these three are as in `model/symbolic.py`
    MAX = 3
    LESS = 4
    LOAD = 5  # from the address x + y
    CHECK = 6  # stops the program unless x equals y
    RUN = 7  # the job; `to` is the step's number
    SHARE = 8  # the next `to` instructions, as x tasks
    STOP = 9


class Instruction(Structure):
    _fields_ = tuple((name, c_int32) for name in ("op", "to", "x", "y"))


class Input(Structure):
    _fields_ = (
        ("data", c_int64),  # an array's address, or a number
        ("form", c_int64),  # see `form`; 0 for a number
        *((name, c_int64) for name in ("shape", "strides", "stride_unit")),  # as in `Buffer`
    )


def form(code: int, ndim: int) -> int:
    return code + 256 * ndim


class Result(Structure):
    """A new array, with no gaps between its elements."""

    _fields_ = (
        *((name, c_int64) for name in ("data", "dtype", "ndim", "nbytes", "zeroed")),
        ("shape", c_int64 * INNER),
        ("strides", c_int64 * INNER),
    )


class Frame(Structure):
    _fields_ = (
        ("job", Job),
        ("image", Image),
        ("itself", c_void_p),
        *((name, c_int64) for name in ("nbytes", "inputs", "results")),
        # The first part of the code checks the inputs, and works out the three fields after these.
        ("first_part", c_void_p),
        ("second_part", c_void_p),
        ("work", c_int64),  # in products
        ("arena_bytes", c_int64),
        ("copy_offset", c_int64),  # where in its scratch a thread keeps a copy of the frame
        ("arena", c_void_p),  # it starts with the threads' scratch
        ("threads", c_int64),  # 0 stands for the pool's limit
        ("series", c_int64),  # from which this call's jobs may number theirs
        ("is_guarded", c_int64),  # whether tensors are known to be plain
        ("after_step", c_void_p),  # null, or a function of the step's number
        # For shared code: the routine that runs it, where it starts, and which task this is.
        ("execute", c_void_p),
        ("shared", c_void_p),
        ("task", c_int64),
    )


type FrameRef = Annotated[Ref, Frame]
