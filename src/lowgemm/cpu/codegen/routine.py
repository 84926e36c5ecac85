"""What the compiler is asked for: one function, described by a hashable value."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from lowgemm.cpu.codegen.binding import process_triple
from lowgemm.cpu.codegen.values import DType

if TYPE_CHECKING:
    from lowgemm.cpu.codegen.function import Function


def host_architecture() -> str:
    """The process's own: to an x86-64 Python on Windows for Arm, `platform.machine` says ARM64."""
    return process_triple().partition("-")[0].replace("arm64", "aarch64")  # Apple's name for it


@dataclass(frozen=True)
class Target:
    """The instructions that generated code may use. The default is the host's baseline."""

    architecture: str = field(default_factory=host_architecture)
    features: tuple[str, ...] = ()  # LLVM's names
    vector_bytes: int = 16
    registers: int = 16
    maskable_bytes: int = 16  # elements at least this wide have masked loads and stores


@dataclass(frozen=True)
class Routine(abc.ABC):
    """A function to generate.

    Its fields must determine its code, because its `repr` keys the compile cache. A field that
    holds another routine is compiled on its own and linked in; `Function.run` calls it.
    """

    target: Target

    parameters: ClassVar[tuple[DType, ...]]
    returns: ClassVar[DType | None] = None

    @abc.abstractmethod
    def emit(self, f: Function, /, *args: Any, **unused: Any) -> None:
        """Write the body, given one value for each of `parameters`."""

    def callees(self) -> dict[str, Routine]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Routine)}

    def imports(self) -> dict[str, int]:
        """The addresses, in this process, of the outside symbols that the code names."""
        return {}
