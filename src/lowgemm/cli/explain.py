"""Show each candidate kernel for an M x K times K x N product, and why it wins or loses."""

from __future__ import annotations

import argparse

import numpy as np

import lowgemm as lg
from lowgemm.model import formats
from lowgemm.model.arguments import count
from lowgemm.model.formats import Array
from lowgemm.model.ranges import Range

_TYPES = [format.name for format in formats.OPERANDS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for size in "MNK":
        parser.add_argument(size, type=int)
    parser.add_argument("--a", choices=_TYPES, metavar="TYPE", help="default: int8, or float32")
    parser.add_argument("--b", choices=_TYPES, metavar="TYPE", help="default: that of a")
    parser.add_argument("--transpose-a", action="store_true", help="a is column-major")
    parser.add_argument(
        "--transpose-b", action="store_true", help="b is column-major, as weight.T is"
    )
    parser.add_argument("--packed", action="store_true", help="b is packed ahead of time")
    parser.add_argument("--linear", action="store_true", help="M rows through a Linear(K -> N)")
    parser.add_argument("--bits", type=int, default=8, help="of that layer; default: 8")
    parser.add_argument("--group", type=int, help="of that layer")
    parser.add_argument("--all", action="store_true", help="list the kernels for other types too")
    parser.add_argument("--kernel", metavar="NAME", help="only kernels whose name contains this")
    parser.add_argument("--tune", action="store_true", help="time the candidates")


def _operand(rows: int, columns: int, name: str, transposed: bool) -> Array:
    """Zero but for one largest value, which decides the kernel; untouched pages take no memory."""
    format = formats.BY_NAME[name]
    array = np.zeros((rows, columns), format.dtype, order="F" if transposed else "C")
    array[:1, :1] = 1 if format.is_float else Range.of_format(format).high
    return array


def run(arguments: argparse.Namespace) -> int:
    m, n, k = (count(size, getattr(arguments, size)) for size in "MNK")
    a_type = arguments.a or ("float32" if arguments.linear else "int8")
    a = _operand(m, k, a_type, arguments.transpose_a)
    b = _operand(k, n, "int8" if arguments.linear else arguments.b or a_type, arguments.transpose_b)
    if arguments.tune:  # untouched pages all share one frame, which would always be in cache
        a, b = a.copy("K"), b.copy("K")
    options = {"kernel": arguments.kernel, "tune": arguments.tune}
    if arguments.linear:
        plan = lg.Linear(b.T, bits=arguments.bits, group=arguments.group).plan(a, **options)
    else:
        plan = lg.plan(a, lg.pack(b) if arguments.packed else b, **options)
    print(plan.report(all_types=arguments.all))
    return 0
