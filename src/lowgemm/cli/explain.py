"""Show each candidate kernel for an M x K times K x N product, and why it wins or loses."""

from __future__ import annotations

import argparse

import numpy as np

import lowgemm as lg
from lowgemm.model.numbers import count
from lowgemm.model.problem import Array

_TYPES = ["bool", "float16", "float32", *(f"{u}int{n}" for n in (8, 16, 32, 64) for u in ("", "u"))]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for size in "MNK":
        parser.add_argument(size, type=int)
    parser.add_argument("--a", choices=_TYPES, default="int8", metavar="TYPE", help="default: int8")
    parser.add_argument("--b", choices=_TYPES, metavar="TYPE", help="default: that of a")
    parser.add_argument("--transpose-a", action="store_true", help="a is column-major")
    parser.add_argument(
        "--transpose-b", action="store_true", help="b is column-major, as weight.T is"
    )
    parser.add_argument("--packed", action="store_true", help="b is packed ahead of time")
    parser.add_argument("--kernel", metavar="NAME", help="only kernels whose name contains this")
    parser.add_argument("--tune", action="store_true", help="time the candidates")


def _operand(rows: int, columns: int, name: str, transposed: bool) -> Array:
    """Zero but for one largest value, which decides the kernel; untouched pages take no memory."""
    array = np.zeros((rows, columns), name, order="F" if transposed else "C")
    array[:1, :1] = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else 1
    return array


def run(arguments: argparse.Namespace) -> int:
    m, n, k = (count(size, getattr(arguments, size)) for size in "MNK")
    a = _operand(m, k, arguments.a, arguments.transpose_a)
    b = _operand(k, n, arguments.b or arguments.a, arguments.transpose_b)
    if arguments.tune:  # untouched pages all share one frame, which would always be in cache
        a, b = a.copy("K"), b.copy("K")
    print(
        lg.plan(
            a, lg.pack(b) if arguments.packed else b, kernel=arguments.kernel, tune=arguments.tune
        )
    )
    return 0
