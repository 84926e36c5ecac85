"""Quantizing and compiling a PyTorch model, with no calibration data (extra `[torch]`)."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "lowgemm.torch needs PyTorch: install lowgemm's extra [torch]"
    ) from error

from typing import Any

from lowgemm.torch import hugging_face
from lowgemm.torch.compiling import compile
from lowgemm.torch.conv import QuantizedConv
from lowgemm.torch.convert import quantize
from lowgemm.torch.embedding import QuantizedEmbedding
from lowgemm.torch.experts import QuantizedExperts, QuantizedStack
from lowgemm.torch.explaining import Explanation, explain
from lowgemm.torch.hugging_face.foreign import from_checkpoint
from lowgemm.torch.linear import QuantizedLinear
from lowgemm.torch.reporting import LayerReport, Report, report

__all__ = [
    "Explanation",
    "LayerReport",
    "QuantizedConv",
    "QuantizedEmbedding",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedStack",
    "Report",
    "compile",
    "explain",
    "from_checkpoint",
    "quantize",
    "report",
]

hugging_face.register_with_transformers()


def __getattr__(name: str) -> Any:
    """`Config` needs transformers, which is optional and slow to import."""
    if name != "Config":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lowgemm.torch.hugging_face.quantizer import Config

    return Config
