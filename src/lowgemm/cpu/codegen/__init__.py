"""A small typed layer over `llvmlite.ir`, and the compiler and cache behind it.

In code that uses it, `for` and `if` run while generating, and `with` runs in the kernel.
"""
