"""Loading models with transformers (extra `[transformers]`).

quantizer    what `from_pretrained` calls, to quantize a model as it loads or to restore a saved one
saved        reads the layers of a saved model
foreign      `from_checkpoint`, for models that other tools quantized
gguf, gguf_blocks, compressed
             read their files
"""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        importlib.import_module("lowgemm.torch.hugging_face.quantizer")


class _AfterImport:
    """Importing transformers takes seconds, so we register when someone else has done that."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _REGISTRY and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        run = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            run(module)
            _register()

        spec.loader.exec_module = exec_module
        return spec


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())
