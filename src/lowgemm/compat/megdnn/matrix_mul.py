"""The operator: its layouts, its type classes and its choice of algorithm."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lowgemm as lg
from lowgemm.api import adapters
from lowgemm.compat.buffers import flag, remembered, typed
from lowgemm.compat.megdnn.formats import FORMATS
from lowgemm.model.arguments import as_array, one_of
from lowgemm.model.call import Call
from lowgemm.model.float_mode import standard_floats
from lowgemm.model.formats import Array, DType
from lowgemm.model.kernel import Attribute, Kernel


class AlgoDataType(enum.Enum):
    """A class of types, as (that of A and B, that of C)."""

    FLOAT32 = ("float32", "float32")
    FLOAT16 = ("float16", "float16")
    QINT8X8X32 = ("int8", "int32")
    INT8X8X16 = ("int8", "int16")
    QUINT8X8X32 = ("uint8", "int32")
    INT16X16X32 = ("int16", "int32")


class TensorLayout(NamedTuple):
    """It can stand for an array in any method but `exec`. Quantized types have a `scale`."""

    shape: tuple[int, ...]
    dtype: DType
    scale: float | None = None


@dataclass
class ExecutionPolicy:
    algo: Kernel | str | None = None  # an algorithm, or its descriptor


class MatrixMul:
    """C = op(A) @ op(B), for arrays or `Quantized` tensors. Algorithms are lowgemm's kernels."""

    def __init__(
        self,
        transpose_a: bool = False,
        transpose_b: bool = False,
        format: str = "DEFAULT",
        compute_mode: str = "DEFAULT",
    ) -> None:
        self.transpose_a = flag("transpose_a", transpose_a)
        self.transpose_b = flag("transpose_b", transpose_b)
        self.format = one_of("format", format, tuple(FORMATS))
        self.compute_mode = one_of("compute_mode", compute_mode, ("DEFAULT", "FLOAT32"))
        self.execution_policy: ExecutionPolicy | Kernel | str | None = ExecutionPolicy()

    def deduce_layout(self, a: Any, b: Any, c: Any = None) -> TensorLayout:
        """C's shape, type and scale. A given `c` may choose int16 for int8, and is checked."""
        layouts = _layout("a", a), _layout("b", b), None if c is None else _layout("c", c)
        return _deduce(self.transpose_a, self.transpose_b, self.format, self.compute_mode, *layouts)

    def _deduce(self, a: TensorLayout, b: TensorLayout, given: TensorLayout | None) -> TensorLayout:
        if a.dtype != b.dtype or (a.scale is None) != (b.scale is None):
            raise TypeError(f"a and b must be of one kind, got {_kind(a)} and {_kind(b)}")
        results = [np.dtype(x.value[1]) for x in AlgoDataType if x.value[0] == a.dtype]
        if not results or (given and given.dtype not in results):
            into = f" into {given.dtype}" if given else ""
            raise TypeError(f"MatrixMul does not multiply {_kind(a)}{into}")
        if self.compute_mode == "FLOAT32" and a.dtype != np.float16:
            raise TypeError(f"compute_mode FLOAT32 is for float16, but a has type {a.dtype}")
        scale = None if a.scale is None else float(np.float32(a.scale) * np.float32(b.scale))
        shape = self._shape(a.shape, b.shape)
        deduced = TensorLayout(shape, given.dtype if given else results[0], scale)
        if given and given.shape != deduced.shape:
            raise ValueError(f"c must have shape {deduced.shape}, got {given.shape}")
        if given and given.scale is not None and np.float32(given.scale) != scale:
            raise ValueError(
                f"c must have the scale of a times that of b, {scale}, got {given.scale}"
            )
        return deduced

    def _shape(self, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
        pack = FORMATS[self.format].pack
        block = (pack,) * (pack > 1)
        if len(a) < 2 or len(b) < 2 or a[2:] != block * 2 or b[2:] != block:
            blocked = f"(M/{pack}, K/{pack}, {pack}, {pack}) and (K/{pack}, N, {pack})"
            wanted = blocked if block else "matrices"
            raise ValueError(f"in {self.format}, a and b must be {wanted}, got {a} and {b}")
        m, k = a[1::-1] if self.transpose_a else a[:2]
        depth, n = b[1::-1] if self.transpose_b else b[:2]
        if k != depth:
            raise ValueError(
                f"a of shape {a} has K = {k * pack}, but b of shape {b} has K = {depth * pack}"
            )
        return (m, n, *block)

    def exec(self, a: Any, b: Any, c: Any = None, workspace: Any = None) -> Any:
        """Overwrite and return `c`, which is made if it is not given."""
        layout, blocked = self.deduce_layout(a, b, c), FORMATS[self.format]
        out = c if c is None else typed("c", _values("c", c, True), layout.dtype, writes=True)
        call = self._call(a, b, layout, out, self._forced())
        context = adapters.CONTEXT
        if workspace is not None:
            context = context._replace(workspace=adapters.as_workspace(workspace))
        result = adapters.run(context, *call)
        if blocked.pack > 1:
            plain, result = result, np.empty(layout.shape, layout.dtype) if out is None else out
            blocked.store_c(plain, result)
        if layout.scale is not None and not isinstance(c, lg.Quantized):
            return lg.Quantized(result, layout.scale)
        return result if c is None else c

    def _call(
        self, a: Any, b: Any, layout: TensorLayout, out: Array | None, choice: adapters.Choice
    ) -> Call:
        blocked = FORMATS[self.format]
        a_zero, b_zero = [x.zero.item() if isinstance(x, lg.Quantized) else 0 for x in (a, b)]
        return Call(
            blocked.plain_a(_values("a", a), self.transpose_a),
            blocked.plain_b(_values("b", b), self.transpose_b),
            out if blocked.pack == 1 else None,
            a_zero,
            b_zero,
            dtype=layout.dtype,
            overflow="wrap" if layout.dtype == np.int16 else "raise",
            kernel=choice,
        )

    def _plan(self, a: Any, b: Any, c: Any, choice: adapters.Choice) -> lg.Plan:
        layout, out = self.deduce_layout(a, b, c), None if c is None else _values("c", c)
        return lg.plan(**self._call(a, b, layout, out, choice)._asdict())

    def _forced(self) -> Kernel | None:
        algo: Any = getattr(self.execution_policy, "algo", self.execution_policy)
        return algo if isinstance(algo, Kernel) else self.get_algorithm_from_desc(algo)

    def get_all_algorithms(self, a: Any, b: Any, c: Any = None) -> list[Kernel]:
        """Every usable one, GEMVs first."""
        return _gemvs_first([x.kernel for x in self._plan(a, b, c, None).candidates if x.supported])

    def select_algo_type(
        self, data_type: AlgoDataType | str, format: str | None = None
    ) -> list[Kernel]:
        """Those that serve a class of types. Each serves every format."""
        one_of("format", format or self.format, tuple(FORMATS))
        if not isinstance(data_type, AlgoDataType):
            names = tuple(AlgoDataType.__members__)
            data_type = AlgoDataType[one_of("data_type", data_type, names)]
        operand, result = (TensorLayout((1, 1), np.dtype(name)) for name in data_type.value)
        return MatrixMul().get_all_algorithms(operand, operand, result)

    def get_algorithm_heuristic(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        workspace_limit_in_bytes: int | None = None,
        positive_attr: Attribute = Attribute.NONE,
        negative_attr: Attribute = Attribute.NONE,
    ) -> Kernel:
        """One that the execution policy names must pass the same tests as any other."""
        select = lg.Select(
            name=getattr(self._forced(), "name", ""),
            workspace_limit=workspace_limit_in_bytes,
            require=positive_attr,
            exclude=negative_attr,
        )
        return self._plan(a, b, c, select).kernel

    @staticmethod
    def get_algorithm_from_desc(desc: str | None) -> Kernel | None:
        """An algorithm's descriptor is its name. An empty one stands for no algorithm."""
        found = next((kernel for kernel in lg.kernels() if kernel.name == desc), None)
        if desc and not found:
            raise lg.NoKernelError(f"no kernel on this machine is named {desc!r}")
        return found

    def get_workspace_in_bytes(self, a: Any, b: Any, c: Any = None) -> int:
        return self._plan(a, b, c, self._forced()).workspace_bytes


@remembered
@standard_floats()
def _deduce(
    transpose_a: bool, transpose_b: bool, format: str, mode: str, *layouts: Any
) -> TensorLayout:
    return MatrixMul(transpose_a, transpose_b, format, mode)._deduce(*layouts)


def _gemvs_first(kernels: list[Kernel]) -> list[Kernel]:
    return sorted(kernels, key=lambda kernel: kernel.method not in ("sweep", "dots"))


def _values(name: str, tensor: Any, writes: bool = False) -> Any:
    if isinstance(tensor, lg.Quantized):
        return tensor.values
    if writes:
        return tensor
    if not isinstance(tensor, TensorLayout):
        return as_array(name, tensor)
    stand_in = np.zeros(tensor.shape, tensor.dtype)  # its untouched pages take no memory
    stand_in.flat[:1] = 127 if stand_in.itemsize == 1 else 32767  # as wide as real values can be
    return stand_in


def _layout(name: str, tensor: Any) -> TensorLayout:
    if isinstance(tensor, TensorLayout):
        return TensorLayout(tuple(tensor.shape), np.dtype(tensor.dtype), tensor.scale)
    values, scale = _values(name, tensor), None
    if isinstance(tensor, lg.Quantized):
        if tensor.scale.size != 1 or tensor.zero.size != 1:
            raise ValueError(f"{name} must have one scale and zero point, got {tensor.scale.shape}")
        scale = tensor.scale.item()
    return TensorLayout(values.shape, values.dtype, scale)


def _kind(layout: TensorLayout) -> str:
    return f"{'' if layout.scale is None else 'quantized '}{layout.dtype}"
