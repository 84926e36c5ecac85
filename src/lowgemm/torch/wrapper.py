"""Replacing a method of one module."""

from __future__ import annotations

from typing import Any

from torch import nn


class Wrapper:
    """Stands for a method. It is copied and pickled with its module, and then starts afresh."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.__setstate__({"_module": module, "_name": name, "_own": vars(module).get(name)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._module: Any = state["_module"]
        of_class = type(self._module), state["_name"]
        self.__wrapped__ = state["_own"] or getattr(*of_class).__get__(self._module)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("__wrapped__", "_traced")}
