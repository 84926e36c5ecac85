"""A small typed layer over `llvmlite.ir`, and the compiler and cache behind it.

In code that uses it, `for` and `if` run while generating, and `with` runs in the kernel.
"""

from lowgemm.cpu.codegen.builder import CACHE_LINE, Span
from lowgemm.cpu.codegen.routine import Address, Function, Routine
from lowgemm.cpu.codegen.structs import Ref
from lowgemm.cpu.codegen.target import Target
from lowgemm.cpu.codegen.values import FLAG, POINTER, Operand, Value, Variable

__all__ = [
    "CACHE_LINE",
    "FLAG",
    "POINTER",
    "Address",
    "Function",
    "Operand",
    "Ref",
    "Routine",
    "Span",
    "Target",
    "Value",
    "Variable",
]
