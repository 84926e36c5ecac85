"""The arguments of one multiplication, and what its caller lets it use."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowgemm.model import formats
from lowgemm.model.arguments import as_format
from lowgemm.model.epilogue import ADD_BIAS, ADD_OUT, STORE, STRIDED, Operation, Source
from lowgemm.model.formats import F32, F64, I32, I64, Format
from lowgemm.model.geometry import Shape, Shaped, Slot, result_shape


class Call(NamedTuple):
    """It starts with the arrays, by `Slot`. The properties need arguments that were checked."""

    a: Any
    b: Any
    out: Any = None
    a_zero: Any = 0
    b_zero: Any = 0
    bias: Any = None
    output: Any = None
    dtype: Any = None
    overflow: Any = "raise"
    accumulate: Any = False
    kernel: Any = None

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[: Slot.PARAMETERS]

    @property
    def shape(self) -> Shape:
        return result_shape(tuple(self.a.shape), tuple(self.b.shape))

    @property
    def source(self) -> Source:
        source: Source = self.output.source if self.output else STRIDED
        return source

    @property
    def is_float(self) -> bool:
        """Whether the sums are."""
        operands = self[:2] if self.source == STRIDED else [self.b]
        return any(formats.of(x).sums.is_float for x in operands)

    @property
    def sums(self) -> Format:
        """In which zero points, bias and the stage apply. A narrower result truncates it."""
        a, b = formats.of(self.a), formats.of(self.b)
        if self.source != STRIDED:
            return b.sums
        if self.is_float:
            return F64 if F64 in (formats.result_of(a, b), self.result) else F32
        return formats.result_of(a, b) if self.output else I64 if self.result.bits == 64 else I32

    def stated_results(self) -> dict[str, Format]:
        """The result's format, as each argument that has a say gives it."""
        stated = {
            "the output stage": self.output and self.output.result(self.is_float),
            "out": getattr(self.out, "dtype", None),
            "dtype": self.dtype,
        }
        return {name: as_format(name, x) for name, x in stated.items() if x is not None}

    @property
    def result(self) -> Format:
        a, b = formats.of(self.a), formats.of(self.b)
        default = formats.result_of(a, b) if self.source == STRIDED else a
        return next(iter(self.stated_results().values()), default)

    @property
    def must_fit(self) -> Format | None:
        """The format that the sums are promised to fit, or else to raise an error."""
        if self.is_float or self.overflow == "wrap":
            return None
        return self.sums if self.output else self.result

    def by_slot(self) -> list[Any]:
        """Each array, or None if it is absent. Numbers and a new result are `Shaped`."""
        arrays = [Shaped((), I64) if isinstance(x, int) else x for x in self.arrays]
        for slot in (Slot.A_ZERO, Slot.B_ZERO):
            if isinstance(self[slot], int) and not self[slot]:
                arrays[slot] = None
        if self.out is None:
            arrays[Slot.OUT] = Shaped(self.shape, self.result)
        return [*arrays, *(self.output.parameters.values() if self.output else ())]

    def epilogue(self) -> tuple[Operation, ...]:
        addends = [ADD_BIAS] * (self.bias is not None) + [ADD_OUT] * bool(self.accumulate)
        return (*addends, *(self.output.operations(self.is_float) if self.output else [STORE]))


class Context(NamedTuple):
    """The CPU's native entry reads the first four fields."""

    launches: dict[Any, Any]  # what earlier calls have prepared, by kind of call
    workspace: Any = None  # flat bytes, where the operands are
    for_torch: bool = False  # whether the result is to become a tensor
    record: Any = None  # for a call that is no plain product: its describer's address, and sizes
    max_threads: int | None = None
    team: int = 0  # the address of `GOMP_parallel`, to run on that runtime's threads

    def forgetful(self) -> Context:
        """For calls whose launches must not outlast them."""
        return self._replace(launches={})

    def remember(self, key: Any, launch: Any) -> None:
        if len(self.launches) >= _MAX_REMEMBERED:
            self.launches.clear()
        self.launches[key] = launch


_MAX_REMEMBERED = 4096  # kinds of call, at under 1 KB each
