"""MegEngine's `MatrixMul` operator, and its two 8x12 int8 strategies."""

from lowgemm.compat.megdnn.matrix_mul import AlgoDataType, ExecutionPolicy, MatrixMul, TensorLayout
from lowgemm.compat.megdnn.strategies import GemmMk4S8_8x12, GemmS8_8x12
from lowgemm.model.kernel import Attribute as AlgoAttribute

__all__ = [
    "AlgoAttribute",
    "AlgoDataType",
    "ExecutionPolicy",
    "GemmMk4S8_8x12",
    "GemmS8_8x12",
    "MatrixMul",
    "TensorLayout",
]
