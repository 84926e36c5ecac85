"""Operators, as steps. Each function adds some to a graph, which write to `out`."""
