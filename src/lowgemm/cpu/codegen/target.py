"""The instructions that generated code may use."""

from __future__ import annotations

from dataclasses import dataclass, field

from lowgemm.cpu.codegen.llvm import process_triple


def host_architecture() -> str:
    """The process's own: to an x86-64 Python on Windows for Arm, `platform.machine` says ARM64."""
    return process_triple().partition("-")[0].replace("arm64", "aarch64")  # Apple's name for it


@dataclass(frozen=True)
class Target:
    """The default is the host's baseline."""

    architecture: str = field(default_factory=host_architecture)
    features: tuple[str, ...] = ()  # LLVM's names
    vector_bytes: int = 16
    registers: int = 16
    maskable_bytes: int = 16  # elements at least this wide have masked loads and stores
