"""Arm Compute Library's `arm_gemm`: its kernel lists and configuration, on our selection rule.

The product is `C[u, b] = A[u, b] @ B[u]`: batches share B and the bias, and multis do not.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import lowgemm as lg
from lowgemm.api import adapters
from lowgemm.compat.buffers import flag, typed
from lowgemm.model.arguments import as_format, count, integers
from lowgemm.model.call import Call, Context
from lowgemm.model.formats import BY_NAME, I8, Array, DType
from lowgemm.model.geometry import Shaped
from lowgemm.model.problem import Problem
from lowgemm.selection import rule


class GemmMethod(enum.IntEnum):
    DEFAULT = 0  # "any" in a config, and the end of a list
    GEMV_BATCHED = 1
    GEMV_PRETRANSPOSED = 2
    GEMV_NATIVE_TRANSPOSED = 3
    GEMM_NATIVE = 4
    GEMM_HYBRID = 5
    GEMM_INTERLEAVED = 6
    QUANTIZE_WRAPPER = 7
    GEMM_HYBRID_QUANTIZED = 8


# Any other method reads its operands where they lie, which Arm calls native.
_METHODS = {"dots": GemmMethod.GEMV_NATIVE_TRANSPOSED, "tiled": GemmMethod.GEMM_INTERLEAVED}
_HYBRID = (GemmMethod.GEMM_HYBRID, GemmMethod.GEMM_HYBRID_QUANTIZED)
_RESULT_TYPES = {"int8": "i4", "uint8": "i4", "int16": "i4", "float16": "f2", "float32": "f4"}


class KernelDescription(NamedTuple):
    method: GemmMethod = GemmMethod.DEFAULT
    name: str = ""
    is_default: bool = False


@dataclass
class GemmConfig:
    """The block sizes are accepted and ignored: they come from this machine's caches."""

    method: GemmMethod = GemmMethod.DEFAULT
    filter: str = ""
    inner_block_size: int = 0
    outer_block_size: int = 0


@dataclass(frozen=True)
class GemmArgs:
    """`dtype` is that of A and B, where upstream has a template argument. 0 threads means any."""

    m: int
    n: int
    k: int
    nbatches: int = 1
    nmulti: int = 1
    tr_a: bool = False
    tr_b: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    maxthreads: int = 0
    pretransposed_hint: bool = False
    config: GemmConfig | None = None
    _: KW_ONLY
    dtype: npt.DTypeLike = np.int8

    def __post_init__(self) -> None:
        for name in ("m", "n", "k", "nbatches", "nmulti", "maxthreads"):
            count(name, getattr(self, name))
        for name in ("tr_a", "tr_b", "pretransposed_hint"):
            flag(name, getattr(self, name))
        as_format("dtype", self.dtype, [BY_NAME[name] for name in _RESULT_TYPES])


@dataclass(frozen=True, eq=False)
class Requantize32:
    """Offsets are zero points. `mul` and `shift` (negative: right) may be per column."""

    bias: npt.ArrayLike | None = None
    a_offset: int = 0
    b_offset: int = 0
    c_offset: int = 0
    shift: npt.ArrayLike = 0
    mul: npt.ArrayLike = 2**31 - 1
    minval: int = -(2**31)
    maxval: int = 2**31 - 1


@dataclass(frozen=True)
class GemmImplementation:
    """One entry of a kernel list. Its functions take `(args)`, or `(args, stage)` with a stage.

    A missing predicate counts as true. A `cycle_estimate` takes the place of `is_recommended`.
    """

    method: GemmMethod
    name: str
    is_supported: Callable[..., bool] | None = None
    is_recommended: Callable[..., bool] | None = None
    instantiate: Callable[..., Any] | None = None
    cycle_estimate: Callable[..., float] | None = None


Implementations = Iterable[GemmImplementation] | None


class _Entry(lg.Kernel):
    """An implementation, as the selection rule sees it. Its problem is its functions' arguments."""

    def __init__(self, implementation: GemmImplementation) -> None:
        self.implementation, self.name = implementation, implementation.name
        self.method = GemmMethod(implementation.method).name

    def refusal(self, problem: Any) -> str | None:
        supports = self.implementation.is_supported
        return None if supports is None or supports(*problem) else "does not support the problem"

    def recommends(self, problem: Any) -> bool:
        predicate = self.implementation.is_recommended
        return predicate is None or predicate(*problem)

    def cost(self, problem: Any) -> float:
        estimate = self.implementation.cycle_estimate
        return super().cost(problem) if estimate is None else estimate(*problem)


def _arguments(args: GemmArgs, stage: Any) -> Any:
    return (args,) if stage is None else (args, stage)


def _judge(
    args: GemmArgs, stage: Any, implementations: Implementations
) -> tuple[list[GemmImplementation], GemmImplementation | None]:
    """Those that support the problem, and the one that is selected."""
    given = gemm_implementation_list(args, stage) if implementations is None else implementations
    listed = list(itertools.takewhile(lambda x: x.method != GemmMethod.DEFAULT, given))
    config = args.config or GemmConfig()
    method = GemmMethod(config.method).name if config.method else None
    select = lg.Select(name=config.filter, method=method)
    candidates = rule.judge(map(_Entry, listed), _arguments(args, stage), select)
    pairs, winner = list(zip(listed, candidates, strict=True)), rule.best(candidates)
    return [x for x, c in pairs if c.supported], next((x for x, c in pairs if c is winner), None)


def find_implementation(
    args: GemmArgs, stage: Any = None, implementations: Implementations = None
) -> GemmImplementation | None:
    """From your own list, or by default from lowgemm's kernels."""
    return _judge(args, stage, implementations)[1]


def get_compatible_kernels(
    args: GemmArgs, stage: Any = None, implementations: Implementations = None
) -> list[KernelDescription]:
    """Every kernel that supports the problem. The config only affects which is the default."""
    supported, default = _judge(args, stage, implementations)
    return [KernelDescription(x.method, x.name, x is default) for x in supported]


def get_gemm_method(
    args: GemmArgs, stage: Any = None, implementations: Implementations = None
) -> KernelDescription:
    kernels = get_compatible_kernels(args, stage, implementations)
    return next((kernel for kernel in kernels if kernel.is_default), KernelDescription())


def gemm(args: GemmArgs, stage: Any = None, implementations: Implementations = None) -> Any:
    """The selected implementation's instance, a `Gemm` by default, or None if there is none."""
    found = find_implementation(args, stage, implementations)
    if found is not None and found.instantiate is None:
        raise TypeError(f"the selected implementation, {found.name!r}, has no instantiate")
    return found and found.instantiate and found.instantiate(*_arguments(args, stage))


def gemm_implementation_list(
    args: GemmArgs, stage: Requantize32 | None = None
) -> list[GemmImplementation]:
    """lowgemm's kernels that can compute this problem, with their estimates."""
    plain = _problem(args, stage)
    packed, listed = dataclasses.replace(plain, packed=True), []
    for kernel in lg.kernels():
        problem, method = plain, _METHODS.get(kernel.method, GemmMethod.GEMM_NATIVE)
        if args.pretransposed_hint and not kernel.refusal(packed):
            problem, method = packed, _HYBRID[stage is not None]
        if not kernel.refusal(problem):
            make = functools.partial(Gemm, kernel, problem)
            estimate = functools.partial(lambda cycles, *_: cycles, kernel.cost(problem))
            listed.append(GemmImplementation(method, kernel.name, None, None, make, estimate))
    return listed


def _shapes(args: GemmArgs) -> dict[str, tuple[int, ...]]:
    """As each buffer is stored."""
    x, y = (args.m, args.k)[:: -1 if args.tr_a else 1], (args.k, args.n)[:: -1 if args.tr_b else 1]
    batches, multis = (args.nmulti, args.nbatches), (args.nmulti, 1)
    a, b, c = (*batches, *x), (*multis, *y), (*batches, args.m, args.n)
    return {"a": a, "b": b, "c": c, "bias": (*multis, 1, args.n)}


def _options(args: GemmArgs, stage: Requantize32 | None) -> tuple[DType, dict[str, Any]]:
    """The type of C, and the options of `matmul` that stand for the stage, alpha and beta."""
    dtype, scaled = np.dtype(args.dtype), (args.alpha, args.beta) != (1, 0)
    if stage is None:
        blend = lg.Blend(args.alpha, args.beta) if scaled else None
        return np.dtype(_RESULT_TYPES[dtype.name]), {"output": blend}
    if not isinstance(stage, Requantize32) or dtype.itemsize > 1 or scaled:
        raise TypeError(
            "the stage must be a Requantize32, for 8-bit operands with alpha 1 and beta 0; "
            f"got {type(stage).__name__} for {dtype} with alpha {args.alpha} and beta {args.beta}"
        )
    scale, clamp = lg.Multiplier(stage.mul, stage.shift), (stage.minval, stage.maxval)
    output = lg.Requantize(scale, zero=stage.c_offset, dtype=dtype, rounding="double", clamp=clamp)
    return dtype, {"a_zero": stage.a_offset, "b_zero": stage.b_offset, "output": output}


def _problem(args: GemmArgs, stage: Requantize32 | None) -> Problem:
    """Any call may bring a bias."""
    (result_type, options), shapes = _options(args, stage), _shapes(args)
    a, b = (Shaped(shapes[name], np.dtype(args.dtype)) for name in "ab")
    operands: Any = a.mT if args.tr_a else a, b.mT if args.tr_b else b
    options |= {"bias": Shaped(shapes["bias"], I8), "out": Shaped(shapes["c"], result_type)}
    return lg.plan(*operands, overflow="wrap", **options).problem


class Gemm:
    """A kernel, set up for one problem. Buffers are flat and dense, or shaped as stored."""

    def __init__(
        self, kernel: lg.Kernel, problem: Problem, args: GemmArgs, stage: Requantize32 | None = None
    ) -> None:
        self.kernel, self.args, self._packs = kernel, args, problem.packed
        (self._result_type, self._options), self._shapes = _options(args, stage), _shapes(args)
        self._context = Context({}, max_threads=args.maxthreads or None)
        self.working_size = adapters.workspace_bytes(kernel, problem, self._context)
        self._bias = None if stage is None or stage.bias is None else integers("bias", stage.bias)
        self._b: Any = None

    def set_working_space(self, buffer: Any) -> None:
        """Use your own buffer of `working_size` bytes as scratch, one call at a time."""
        self._context = self._context._replace(workspace=adapters.as_workspace(buffer))

    def pretranspose_b(self, b: npt.ArrayLike) -> None:
        """Take a snapshot of B, packed if the kernel is a hybrid, for `execute` to use."""
        matrices = self._operand("b", b, self.args.tr_b)
        self._b = lg.pack(matrices) if self._packs else matrices.copy("K")

    def execute(
        self, a: npt.ArrayLike, b: npt.ArrayLike | None, c: Array, bias: npt.ArrayLike | None = None
    ) -> None:
        """After `pretranspose_b`, `b` is not read and may be None. `bias` is added to each sum."""
        if b is None and self._b is None:
            raise ValueError("b may be None only after pretranspose_b")
        left = self._operand("a", a, self.args.tr_a)
        right = self._operand("b", b, self.args.tr_b) if self._b is None else self._b
        out = self._shaped("c", typed("c", c, self._result_type, writes=True))
        bias = self._bias if bias is None else bias
        addend = None if bias is None else self._shaped("bias", np.asarray(bias))
        call = Call(left, right, out, bias=addend, kernel=self.kernel, **self._options)
        adapters.run(self._context, *call)

    def _operand(self, name: str, given: Any, transposed: bool) -> Array:
        matrices = self._shaped(name, typed(name, given, self.args.dtype))
        return np.ascontiguousarray(matrices).mT if transposed else np.ascontiguousarray(matrices)

    def _shaped(self, name: str, array: Array) -> Array:
        shape = self._shapes[name]
        size = math.prod(shape)
        if array.ndim == 1 and array.size >= size:
            return array[:size].reshape(shape)
        if [x for x in array.shape if x != 1] != [x for x in shape if x != 1]:
            raise ValueError(
                f"{name} must have shape {shape} or be {size} flat elements, got {array.shape}"
            )
        return array.reshape(shape)
